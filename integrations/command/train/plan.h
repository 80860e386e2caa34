#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "engine/config/settings.h"
#include "integrations/command/train/corpus.h"
#include "integrations/models/gpt_spec.h"
#include "tessera/trainer_arguments.h"

namespace tessera::training {

/// The size of data that has no epochs.
inline constexpr size_t kEndless = size_t{1} << 52;

/// What the user asked of `tessera train`.
struct Request {
  TrainerArguments arguments;
  std::string data;
  std::string eval_data;
  std::string model = "gpt";
  int64_t seq_len = 128;
  int64_t sample_bytes = 0;
  bool no_dropout = false;
  bool exports = false;
  int64_t timeout_seconds = 600;
};

/// A request, checked and completed.
struct Plan {
  TrainerArguments arguments;
  config::Settings settings;
  std::optional<models::GptSpec> gpt;  ///< Unless the model is a folder.
  Corpus data;
  std::optional<Corpus> eval_data;
  /// Each step draws its sequences from anywhere in the text, and there are no epochs.
  bool draws = false;
  bool resumes = false;  ///< It is asked to, and there is a checkpoint.
  /// Whether `model_folder` is this run's, since no other run's model lay there when it began.
  bool owns_model = false;
};

/// Whether the run ends with an export to `model_folder`.
bool writes_model(const Request& request);
std::filesystem::path model_folder(const Request& request);
/// Throws `UsageError` if the run would export over a model that is there.
void protect_earlier_export(const Request& request, bool resumes);

/// Throws `ConfigError` or `UsageError` for whatever can be refused without a model.
Plan make_plan(const Request& request, int ranks);

}  // namespace tessera::training
