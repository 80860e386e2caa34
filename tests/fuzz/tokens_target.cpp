#include <cstdint>
#include <cstring>

#include "integrations/data/token_file.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

constexpr size_t kCountOffset = 16;
constexpr size_t kHeaderBytes = 24;

void read_sequences(const data::TokenFile& file, std::string_view bytes, int64_t length) {
  std::vector<uint32_t> entries(file.size() + length + 1);
  bytes.copy(reinterpret_cast<char*>(entries.data()), bytes.size(), kHeaderBytes);
  std::vector<int64_t> inputs(length);
  std::vector<int64_t> targets(length);
  int64_t position = 0;
  for (size_t sequence = 0; sequence < file.sequences(length); ++sequence) {
    file.read(sequence, inputs, targets);
    for (int64_t i = 0; i < length; ++i, ++position) {
      const bool inside = position + 1 < file.size();
      const uint32_t next = entries[position + 1];
      promise(inputs[i] == (inside ? entries[position] & INT32_MAX : 0), "inputs are the file's");
      promise(targets[i] == (inside && next <= INT32_MAX ? next : data::TokenFile::kIgnored),
              "a target is the next token, unless that is masked");
      promise(inputs[i] < file.vocab() && targets[i] < file.vocab(), "tokens fit the vocabulary");
    }
  }
  promise(position + 1 >= file.size(), "every token but the first is a target");
}

bool read_tokens(std::string_view bytes) {
  const std::filesystem::path path = put("tokens", bytes);
  if (!data::is_token_file(path)) {
    promise(!passes<UsageError>([&] { const data::TokenFile file(path); }), "no other file opens");
    return false;
  }
  return passes<FileError>([&] {
    const data::TokenFile file(path);
    promise(kHeaderBytes + 4 * file.size() == bytes.size(), "the tokens fill the file");
    for (const int64_t length : {1, 3, 64}) read_sequences(file, bytes, length);
  });
}

}  // namespace

bool tokens_target(std::string_view input) {
  if (read_tokens(input)) return true;
  if (input.size() < kHeaderBytes) return false;
  // Once more with the right count, which a change of length rarely keeps.
  const uint64_t count = (input.size() - kHeaderBytes) / 4;
  std::string mended(input.substr(0, kHeaderBytes + 4 * count));
  std::memcpy(&mended[kCountOffset], &count, sizeof count);
  return read_tokens(mended);
}

}  // namespace tessera::fuzz
