#pragma once

#include <string>
#include <string_view>

#include "integrations/models/specs.h"
#include "tessera/config.h"

namespace tessera::models {

/// A Hugging Face config.json.
class ModelConfig {
 public:
  /// Throws `UsageError` with the key, for a wrong value or for maths that tessera lacks.
  explicit ModelConfig(const Config& json);
  /// That of the built-in GPT.
  explicit ModelConfig(const GptSpec& shape);

  const ModelSpec& spec() const { return spec_; }
  int64_t vocab() const;
  int64_t positions() const;
  /// The file of weights that it names, or else an empty name.
  std::string weights_name() const;

  /// Leaves the file's contents as they are.
  void turn_off_dropout();

  /// Strict JSON, with every key that was given. `dtype` is PyTorch's name for that of the weights.
  std::string to_json(std::string_view dtype) const;

 private:
  ModelSpec spec_;
  Config json_;
};

}  // namespace tessera::models
