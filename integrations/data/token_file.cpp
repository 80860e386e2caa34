#include "integrations/data/token_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "engine/files/file.h"
#include "tessera/error.h"

namespace tessera::data {
namespace {

static_assert(std::endian::native == std::endian::little);

struct TokenFileHeader {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t vocab;
  uint64_t tokens;
  uint64_t records;  ///< Not in format 1.

  int64_t bytes() const { return version == 1 ? 24 : 32; }
};
static_assert(sizeof(TokenFileHeader) == 32);

// No UTF-8 text starts with its first byte.
constexpr std::string_view kTokenMagic = "\x89TOKENS\n";
constexpr uint32_t kMaskBit = 1U << 31;
constexpr uint64_t kRunsOnBit = uint64_t{1} << 63;
/// Models round their vocabulary up past their tokenizer's, by no more than this. For one that
/// pads more, tools/make_tokens.py records the model's size.
constexpr int64_t kMostVocabPadding = 1024;
constexpr std::string_view kMakeAgain = "make it again with tools/make_tokens.py";

TokenFileHeader read_token_header(const files::InputFile& file) {
  if (!file.starts_with(kTokenMagic)) {
    throw UsageError("'" + file.path().string() +
                     "' is not a token file; make one from text with tools/make_tokens.py");
  }
  TokenFileHeader header{};
  const std::span into = std::as_writable_bytes(std::span(&header, 1));
  file.read(0, into.first(offsetof(TokenFileHeader, records)));
  if (header.version == 2) {
    file.read(0, into);
  } else if (header.version != 1) {
    files::refuse_file(
        file.path(), "has version " + std::to_string(header.version) + " of the format, not 1 or 2",
        kMakeAgain);
  }
  if (header.vocab == 0 || header.vocab > kMaskBit) {
    files::refuse_file(file.path(), "has an impossible size of vocabulary", kMakeAgain);
  }
  const uint64_t bytes = file.size() - header.bytes();
  if (__uint128_t{header.tokens} * sizeof(uint32_t) +
          __uint128_t{header.records} * sizeof(uint64_t) !=
      bytes) {
    files::refuse_file(file.path(),
                       "has " + std::to_string(bytes) + " bytes where its header promises " +
                           std::to_string(header.tokens) + " tokens of 4 bytes" +
                           (header.records > 0 ? " and their records" : ""),
                       kMakeAgain);
  }
  return header;
}

std::vector<uint64_t> read_ends(const files::InputFile& file, const TokenFileHeader& header) {
  if (header.version == 1 && header.tokens > 0) return {header.tokens | kRunsOnBit};
  std::vector<uint64_t> ends(header.records);
  const std::span bytes = std::as_writable_bytes(std::span(ends));
  file.read(file.size() - std::ssize(bytes), bytes);
  uint64_t last = 0;
  const auto rises = [&](uint64_t end) {
    return std::exchange(last, end & ~kRunsOnBit) < (end & ~kRunsOnBit);
  };
  if (std::ranges::all_of(ends, rises) && last == header.tokens) return ends;
  files::refuse_file(file.path(), "has records that do not cover its tokens in order", kMakeAgain);
}

std::shared_ptr<const uint32_t> map_tokens(const files::InputFile& file, int64_t header_bytes) {
  const auto bytes = static_cast<size_t>(file.size());
  void* start = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) {
    files::refuse_file(file.path(), "cannot be mapped: " + std::generic_category().message(errno),
                       "copy it to a local disk, or raise the limit on address space");
  }
  return {reinterpret_cast<const uint32_t*>(static_cast<const std::byte*>(start) + header_bytes),
          [start, bytes](const uint32_t* /*tokens*/) { munmap(start, bytes); }};
}

/// False if touching these tokens would raise SIGBUS. Kernels before 5.14 cannot tell.
bool can_page_in(std::span<const uint32_t> tokens) {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older headers lack.
  const std::span bytes = std::as_bytes(tokens);
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize();
  void* page = const_cast<std::byte*>(bytes.data()) - into_page;
  return madvise(page, into_page + bytes.size(), kPopulateRead) == 0 || errno != EFAULT;
}

}  // namespace

bool is_token_file(const std::filesystem::path& path) {
  // Opening a pipe, even for a moment, could end its writer.
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  try {
    return files::InputFile(path).starts_with(kTokenMagic);
  } catch (const FileError&) {
    return false;
  }
}

TokenFile::TokenFile(const std::filesystem::path& path) : path_(path) {
  const files::InputFile file(path);
  const TokenFileHeader header = read_token_header(file);
  size_ = static_cast<int64_t>(header.tokens);
  vocab_ = header.vocab;
  tokens_ = map_tokens(file, header.bytes());
  ends_ = std::make_shared<const std::vector<uint64_t>>(read_ends(file, header));
}

Record TokenFile::record(size_t index) const {
  const auto end_of = [this](size_t each) {
    return static_cast<int64_t>(ends_->at(each) & ~kRunsOnBit);
  };
  const int64_t first = index > 0 ? end_of(index - 1) : 0;
  return {{first, end_of(index) - first - 1}, (ends_->at(index) & kRunsOnBit) != 0};
}

void TokenFile::require_vocab(int64_t model_vocab) const {
  if (model_vocab >= vocab_ && model_vocab - vocab_ <= kMostVocabPadding) return;
  files::refuse_file(path_,
                     "has a vocab of " + std::to_string(vocab_) + ", but the model's is " +
                         std::to_string(model_vocab),
                     "make it with this model's own tokenizer");
}

void TokenFile::read(Piece piece, std::span<int64_t> inputs, std::span<int64_t> targets) const {
  const auto id_at = [this](int64_t position) {
    const int64_t id = tokens_.get()[position] & ~kMaskBit;
    if (id < vocab_) return id;
    files::refuse_file(path_,
                       "has token " + std::to_string(id) + " at position " +
                           std::to_string(position) + ", beyond its vocabulary of " +
                           std::to_string(vocab_),
                       kMakeAgain);
  };
  const auto [first, count] = piece;
  if (!can_page_in(std::span(tokens_.get() + first, count + 1))) {
    files::refuse_file(path_, "was cut short while in use, or its disk has failed",
                       "restore it, and resume");
  }
  for (int64_t i = 0; i < count; ++i) {
    inputs[i] = id_at(first + i);
    const int64_t next = id_at(first + i + 1);
    targets[i] = (tokens_.get()[first + i + 1] & kMaskBit) != 0 ? kIgnored : next;
  }
}

}  // namespace tessera::data
