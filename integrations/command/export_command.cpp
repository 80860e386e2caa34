#include <iostream>
#include <map>

#include "integrations/command/commands.h"
#include "integrations/command/options.h"
#include "tessera/checkpoints.h"
#include "tessera/error.h"

namespace tessera::command {

int export_checkpoint(const Arguments& arguments) {
  std::string checkpoint;
  std::string output;
  std::string dtype;
  Options options(
      "Usage: tessera export CHECKPOINT OUTPUT.safetensors [--dtype D]\n\n"
      "Writes the whole weights and buffers of a checkpoint, under the model's own names.");
  auto add = options.add();
  add("checkpoint", po::value(&checkpoint)->required()->value_name("DIR"),
      "a tag's folder, or the folder above it for its latest");
  add("output", po::value(&output)->required()->value_name("FILE"), "the file to write");
  add("dtype", po::value(&dtype)->value_name("D"),
      "fp64, fp32, bf16 or fp16; by default fp32, or fp64 for such weights");
  options.add_positional("checkpoint");
  options.add_positional("output");
  if (!options.parse(arguments)) return 0;

  const std::map<std::string, at::ScalarType> known = {
      {"fp64", at::kDouble},   {"float64", at::kDouble},   {"fp32", at::kFloat},
      {"float32", at::kFloat}, {"fp16", at::kHalf},        {"float16", at::kHalf},
      {"bf16", at::kBFloat16}, {"bfloat16", at::kBFloat16}};
  std::optional<at::ScalarType> chosen;
  if (options.given("dtype")) {
    if (!known.contains(dtype)) {
      throw UsageError("--dtype is '" + dtype + "'; choose fp32, bf16 or fp16, or else fp64");
    }
    chosen = known.at(dtype);
  }
  const std::vector<std::string> absent = export_weights(checkpoint, output, chosen);
  if (!absent.empty()) {
    std::cerr << "tessera: notice: the checkpoint was saved without " << absent.size()
              << " frozen parameters, such as " << absent.front() << '\n';
  }
  return 0;
}

}  // namespace tessera::command
