#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "integrations/command/train/corpus.h"
#include "integrations/exported/program/input_rules.h"
#include "integrations/models/gpt_spec.h"
#include "tessera/language_model.h"
#include "tessera/trainer_arguments.h"

namespace tessera::training {

/// The size of data that has no epochs.
inline constexpr size_t kEndless = size_t{1} << 52;
inline constexpr int64_t kByteValues = 256;

/// What the user asked of `tessera train`.
struct Request {
  TrainerArguments arguments;
  std::string data;
  std::string eval_data;
  std::string model = "gpt";
  std::string eval_model;
  std::string base_model;
  std::optional<LoraOptions> lora;
  int64_t seq_len = 128;
  int64_t sample_bytes = 0;
  bool no_dropout = false;
  bool exports = false;
  int64_t timeout_seconds = 600;
};

/// What `tessera train` has to know of a .pt2 file before it loads the weights.
struct ExportSummary {
  int64_t vocab = 0;
  std::vector<std::string> blocks;  ///< The outermost modules whose own names are numbers.
  exported::InputRules input_rules;
};

/// A request, checked and completed.
struct Plan {
  TrainerArguments arguments;
  config::Settings settings;
  // Without either, the model is a folder.
  std::optional<models::GptSpec> gpt;
  std::optional<ExportSummary> pt2;
  std::string lora;  ///< The adapters that train, in words. Empty without any.
  Corpus data;
  std::optional<Corpus> eval_data;
  /// Each step draws its sequences from anywhere in the text, and there are no epochs.
  bool draws = false;
  bool resumes = false;  ///< It is asked to, and there is a checkpoint.
  /// Whether its exports' folders are this run's, since no other run's lay there when it began.
  bool owns_model = false;
};

/// Whether the run ends with an export to `model_folder`.
bool writes_model(const Request& request);
std::filesystem::path model_folder(const Request& request);
/// Whether only LoRA adapters train: new ones, or those that the model's folder holds.
bool trains_adapter(const Request& request);
bool writes_adapter(const Request& request);
std::filesystem::path adapter_folder(const Request& request);
/// Throws `UsageError` if the run would export over a model or an adapter that is there.
void protect_earlier_export(const Request& request, bool resumes);

/// Throws `ConfigError` or `UsageError` for whatever can be refused without a model.
Plan make_plan(const Request& request, int ranks);

}  // namespace tessera::training
