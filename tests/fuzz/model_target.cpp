#include <optional>

#include "engine/files/weight_files.h"
#include "integrations/models/model_config.h"
#include "tests/files/raw_file.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

bool read_model_config(std::string_view text) {
  Config json;
  std::optional<models::ModelConfig> model;
  if (!passes<ConfigError>([&] { json = Config::from_string(text); }) ||
      !passes<UsageError>([&] { model.emplace(json); })) {
    return false;
  }
  model->weights_name();
  for (const models::WeightShape& weight : models::layout_of(model->spec()).weights) {
    promise(files::bits_of(weight.sizes, 1).value_or(0) > 0, "a weight's elements can be counted");
  }
  const std::string exported = model->to_json("float32");
  promise(models::ModelConfig(Config::from_string(exported)).to_json("float32") == exported,
          "an exported config.json exports as itself");
  return true;
}

bool read_index(std::string_view text) {
  const auto put_tensor = [](const std::string& file, const std::string& name) {
    put(file, test::raw_safetensors(
                  "{\"" + name + R"(":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})", "x"));
  };
  put_tensor("model/a.safetensors", "a");
  put_tensor("model/b.safetensors", "b");
  put_tensor("outside.safetensors", "outside");
  const std::filesystem::path index = put("model/model.safetensors.index.json", text);
  return passes<FileError>([&] {
    const files::WeightFiles weights(index);
    promise(!weights.names().empty(), "an index gives tensors");
    promise(weights.find("outside") == nullptr, "an index stays in its folder");
  });
}

}  // namespace

bool model_target(std::string_view input) {
  const std::vector<std::string_view> parts = split(input);
  const bool has_weights = parts.size() == 1 || read_index(parts[1]);
  return read_model_config(parts[0]) && has_weights;
}

}  // namespace tessera::fuzz
