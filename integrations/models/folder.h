#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/files/file.h"
#include "engine/files/weight_files.h"
#include "integrations/models/model_config.h"

namespace tessera::models {

/// A Hugging Face folder whose files agree with its config.json. They stay open.
struct ModelFolder {
  /// Throws `UsageError`, or `FileError` for a damaged file.
  explicit ModelFolder(const std::filesystem::path& folder);

  ModelConfig config;
  std::filesystem::path path;  ///< Absolute.
  std::shared_ptr<const files::WeightFiles> weights;
  /// By the model's name for a parameter, that in the files.
  std::map<std::string, std::string> stored_names;
  /// The tokenizer and the generation settings, which an export takes along.
  std::vector<std::shared_ptr<const files::InputFile>> companions;
};

struct FolderSummary {
  int64_t vocab = 0;
  int64_t positions = 0;
};

/// Makes every check of `from_pretrained` that needs no tensors. Throws `UsageError`, or
/// `FileError` for a damaged file.
FolderSummary summarize_folder(const std::filesystem::path& folder);

/// Throws `UsageError` if an export to `target` would change the model in `source`.
void protect_source(const std::filesystem::path& source, const std::filesystem::path& target);

/// Removes from `folder` the tokenizer and generation files that have no namesake in `kept`.
/// `transformers` would mix those of an earlier export with the new ones.
void remove_other_companions(const std::filesystem::path& folder,
                             const std::vector<std::shared_ptr<const files::InputFile>>& kept);

}  // namespace tessera::models
