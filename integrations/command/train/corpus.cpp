#include "integrations/command/train/corpus.h"

#include <algorithm>
#include <array>
#include <random>

#include "engine/files/file.h"
#include "integrations/command/train/text_file.h"
#include "tessera/error.h"

namespace tessera::training {

Corpus::Corpus(const std::string& flag, const std::filesystem::path& path, const CorpusNeeds& needs)
    : length_(needs.length) {
  try {
    if (data::is_token_file(path)) {
      open_tokens(path, needs);
    } else {
      open_text(path, needs);
    }
  } catch (const FileError& error) {
    throw UsageError(flag + " " + error.what());
  }
}

void Corpus::open_tokens(const std::filesystem::path& path, const CorpusNeeds& needs) {
  const data::TokenFile file(path);
  tokens_ = std::make_shared<const data::Packing>(file, length_, needs.rows);
  if (tokens_->sequences() == 0) {
    files::refuse_file(path, "has no token to predict",
                       file.size() < 2 ? "give more text" : "give a larger --seq-len");
  }
  if (!needs.tokenizer.empty()) return file.require_vocab(needs.vocab);
  if (file.vocab() <= needs.vocab) return;
  const std::string vocab = std::to_string(file.vocab());
  files::refuse_file(
      path, "has a vocab of " + vocab + ", but the model's is " + std::to_string(needs.vocab),
      "give the model vocab=" + vocab);
}

void Corpus::open_text(const std::filesystem::path& path, const CorpusNeeds& needs) {
  if (!needs.tokenizer.empty()) {
    const files::InputFile exists(path);
    files::refuse_file(path, "is no token file, and this model reads tokens, not bytes",
                       "make one with tools/make_tokens.py (installed as tessera-make-tokens), "
                       "giving it --model " +
                           needs.tokenizer);
  }
  text_ = std::make_shared<const std::string>(read_clean_text(path));
  if (size() <= length_) {
    files::refuse_file(path,
                       "has " + std::to_string(size()) + " bytes, but one sequence takes " +
                           std::to_string(length_ + 1),
                       "give more text or a smaller --seq-len");
  }
  const auto stray =
      std::ranges::find_if(*text_, [&](char c) { return static_cast<uint8_t>(c) >= needs.vocab; });
  if (stray == text_->end()) return;
  files::refuse_file(path,
                     "holds the byte " + std::to_string(static_cast<uint8_t>(*stray)) +
                         ", but the model's vocab is " + std::to_string(needs.vocab),
                     "use vocab=256 or more");
}

void Corpus::read(size_t sequence, std::span<int64_t> inputs, std::span<int64_t> targets,
                  std::span<int64_t> positions) const {
  if (tokens_) return tokens_->read(sequence, inputs, targets, positions);
  read_text(static_cast<int64_t>(sequence) * length_, inputs, targets, positions);
}

void Corpus::draw(int64_t seed, int64_t step, int64_t index, std::span<int64_t> inputs,
                  std::span<int64_t> targets, std::span<int64_t> positions) const {
  // The standard fixes seed_seq's output, unlike that of its distributions.
  std::seed_seq mixer = {seed, seed >> 32, step, index};
  std::array<uint32_t, 2> words = {};
  mixer.generate(words.begin(), words.end());
  const uint64_t start = (uint64_t{words[0]} << 32 | words[1]) % (size() - length_);
  read_text(static_cast<int64_t>(start), inputs, targets, positions);
}

void Corpus::read_text(int64_t start, std::span<int64_t> inputs, std::span<int64_t> targets,
                       std::span<int64_t> positions) const {
  for (int64_t i = 0; i < length_; ++i) {
    const bool padding = start + i + 1 >= size();
    positions[i] = i;
    inputs[i] = padding ? 0 : static_cast<uint8_t>((*text_)[start + i]);
    targets[i] =
        padding ? data::TokenFile::kIgnored : static_cast<uint8_t>((*text_)[start + i + 1]);
  }
}

}  // namespace tessera::training
