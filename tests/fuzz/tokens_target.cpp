#include <algorithm>
#include <cstdint>
#include <cstring>

#include "integrations/data/packing.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

constexpr size_t kCountOffset = 16;
constexpr size_t kHeaderBytes = 24;

void read_sequences(const data::TokenFile& file, std::string_view bytes, int64_t length) {
  std::vector<uint32_t> entries(file.size());
  const size_t header = bytes[8] == 1 ? kHeaderBytes : kHeaderBytes + 8;
  bytes.copy(reinterpret_cast<char*>(entries.data()), 4 * entries.size(), header);
  using Pairs = std::vector<std::pair<int64_t, int64_t>>;
  Pairs expected;
  for (size_t i = 0; i < file.records(); ++i) {
    const auto [piece, runs_on] = file.record(i);
    for (int64_t at = piece.first;
         at < piece.first + (runs_on ? piece.count : std::min(piece.count, length)); ++at) {
      if (entries.at(at + 1) <= INT32_MAX)
        expected.emplace_back(entries[at] & INT32_MAX, entries[at + 1]);
    }
  }
  const data::Packing packing(file, length, data::Packing::Rows::packed);
  std::vector<int64_t> inputs(length);
  std::vector<int64_t> targets(length);
  std::vector<int64_t> positions(length);
  Pairs found;
  for (size_t sequence = 0; sequence < packing.sequences(); ++sequence) {
    packing.read(sequence, inputs, targets, positions);
    for (int64_t i = 0; i < length; ++i) {
      promise(inputs[i] < file.vocab() && targets[i] < file.vocab(), "tokens fit the vocabulary");
      promise(positions[i] == 0 || (i > 0 && positions[i] == positions[i - 1] + 1),
              "positions count up");
      if (targets[i] != data::TokenFile::kIgnored) found.emplace_back(inputs[i], targets[i]);
    }
  }
  promise(std::ranges::is_permutation(found, expected), "each target that fits comes once");
}

bool read_tokens(std::string_view bytes) {
  const std::filesystem::path path = put("tokens", bytes);
  if (!data::is_token_file(path)) {
    promise(!passes<UsageError>([&] { const data::TokenFile file(path); }), "no other file opens");
    return false;
  }
  return passes<FileError>([&] {
    const data::TokenFile file(path);
    promise(kHeaderBytes + 4 * file.size() <= bytes.size(), "the file has its tokens");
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
