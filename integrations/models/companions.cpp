#include "integrations/models/companions.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace tessera::models {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplates = "additional_chat_templates";
constexpr std::array kCompanionPatterns = {"tokenizer*.json",
                                           "tokenizer.model",
                                           "tokenizer.model.v*",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "vocab.txt",
                                           "merges.txt",
                                           "tekken.json",
                                           "spiece.model",
                                           "sentencepiece*.model",
                                           "*.tiktoken",
                                           "tokenization_*.py",
                                           "chat_template.jinja",
                                           "chat_template.json",
                                           "generation_config.json"};

std::vector<fs::path> companions_in(const fs::path& folder) {
  std::vector<fs::path> names;
  for (const fs::path& entry : files::entries_of(folder)) {
    const fs::path name = entry.filename();
    const auto fits = [&](const char* pattern) {
      return fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0;
    };
    if (std::ranges::any_of(kCompanionPatterns, fits)) names.push_back(name);
  }
  for (const fs::path& entry : files::entries_of(folder / kTemplates)) {
    if (entry.extension() == ".jinja") names.push_back(kTemplates / entry.filename());
  }
  return names;
}

}  // namespace

Companions open_companions(const fs::path& folder) {
  Companions all;
  for (const fs::path& name : companions_in(folder)) {
    all.emplace(name, std::make_shared<const files::InputFile>(folder / name));
  }
  return all;
}

void remove_other_companions(const fs::path& folder, const Companions& kept) {
  for (const fs::path& name : companions_in(folder)) {
    // Code is used only if the tokenizer's config names it.
    if (kept.contains(name) || name.extension() == ".py") continue;
    std::error_code error;
    fs::remove(folder / name, error);
    if (!error) continue;
    files::refuse_file(folder / name,
                       "is an earlier model's and cannot be removed: " + error.message(),
                       "remove it by hand");
  }
}

}  // namespace tessera::models
