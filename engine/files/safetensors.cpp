// The format: a little-endian 64-bit length, a JSON header of that length, and the tensors' data
// without gaps. The header gives each tensor's dtype, shape and range within the data.

#include "engine/files/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "engine/files/deepspeed_checkpoint.h"
#include "engine/files/json_file.h"
#include "tessera/error.h"

namespace tessera::files {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";

constexpr std::array<std::pair<std::string_view, int>, 22> kDtypeBits{{
    {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
    {"I8", 8},          {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},    {"BF16", 16},
    {"U32", 32},        {"I32", 32},    {"F32", 32},    {"U64", 64},    {"I64", 64},
    {"F64", 64},        {"C64", 64},
}};

// What is wrong with a header: a FileError for the reader, and a UsageError for the writer.
class HeaderFlaw : public Error {
 public:
  using Error::Error;
  HeaderFlaw(const TensorInfo& tensor, const std::string& flaw)
      : Error("tensor " + excerpt(tensor.name) + " " + flaw) {}
};

int64_t data_bytes(const TensorInfo& tensor) {
  const std::optional<int> element_bits = dtype_bits(tensor.dtype);
  if (!element_bits) throw HeaderFlaw(tensor, "has the unknown dtype " + excerpt(tensor.dtype));
  if (tensor.shape.size() > kMaxDimensions) {
    throw HeaderFlaw(
        tensor, "has more than the limit of " + std::to_string(kMaxDimensions) + " dimensions");
  }
  const std::optional<int64_t> bits = bits_of(tensor.shape, *element_bits);
  if (!bits) throw HeaderFlaw(tensor, "has the impossible shape " + json(tensor.shape).dump());
  if (*bits % 8 != 0) throw HeaderFlaw(tensor, "does not fill whole bytes");
  return *bits / 8;
}

std::optional<std::vector<int64_t>> parse_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || !std::in_range<int64_t>(size.get<uint64_t>()))
      return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

// The offset that this gives is still relative to the start of the data.
TensorInfo parse_tensor(const std::string& name, const json& entry) {
  TensorInfo tensor;
  tensor.name = name;
  const auto dtype = entry.find("dtype");
  const auto shape = parse_sizes(entry, "shape");
  const auto range = parse_sizes(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string()) throw HeaderFlaw(tensor, "has no dtype");
  if (!shape) throw HeaderFlaw(tensor, "has no valid shape");
  if (!range || range->size() != 2) throw HeaderFlaw(tensor, "has no valid data_offsets");
  tensor.dtype = dtype->get<std::string>();
  tensor.shape = *shape;
  tensor.offset = range->front();
  tensor.bytes = data_bytes(tensor);
  if (const int64_t given = range->back() - range->front(); given != tensor.bytes) {
    throw HeaderFlaw(tensor, "has " + std::to_string(given) +
                                 " bytes where its dtype and shape need " +
                                 std::to_string(tensor.bytes));
  }
  return tensor;
}

Metadata parse_metadata(const json& entry) {
  if (entry.is_null()) return {};
  const auto is_text = [](const json& value) { return value.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
    throw HeaderFlaw(std::string(kMetadataKey) + " does not map names to strings");
  }
  return entry.get<Metadata>();
}

// Sorts the tensors by position, checks that they cover the data exactly, and makes their offsets
// relative to the file.
void place_tensors(std::vector<TensorInfo>& tensors, int64_t data_start, const InputFile& file) {
  std::sort(tensors.begin(), tensors.end(), [](const TensorInfo& a, const TensorInfo& b) {
    return std::tie(a.offset, a.bytes, a.name) < std::tie(b.offset, b.bytes, b.name);
  });
  int64_t end = 0;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.offset < end) throw HeaderFlaw(tensor, "overlaps the one before it");
    if (tensor.offset > end) throw HeaderFlaw(tensor, "leaves a gap before it");
    end += tensor.bytes;
  }
  if (const int64_t present = file.size() - data_start; present != end) {
    refuse_file(file.path(),
                std::string(present < end ? "is truncated" : "is too long") + ": it has " +
                    std::to_string(present) + " bytes of data where its header describes " +
                    std::to_string(end),
                kGetAgain);
  }
  for (TensorInfo& tensor : tensors) tensor.offset += data_start;
}

int64_t read_header_length(const InputFile& file) {
  constexpr int64_t kShownBytes = 32;
  uint64_t length = 0;
  const bool has_header = file.size() > kLengthBytes;
  if (has_header) file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  const bool within_limit = has_header && length <= kMaxJsonBytes;
  if (within_limit && std::cmp_less_equal(length, file.size() - kLengthBytes)) {
    return static_cast<int64_t>(length);
  }
  refuse_deepspeed(file.path());
  if (within_limit || !has_header) {
    refuse_file(file.path(),
                "is truncated: its " + std::to_string(file.size()) + " bytes end inside the header",
                kGetAgain);
  }
  refuse_file(file.path(),
              "is not a safetensors file: it starts with " +
                  excerpt(file.read_text(0, std::min(file.size(), kShownBytes))) +
                  ", so its header would exceed the limit of " + std::to_string(kMaxJsonBytes) +
                  " bytes",
              "if it is a Git LFS pointer, run `git lfs pull`; if it is a pickle, as torch.save "
              "writes, convert it with Python's safetensors.torch.save_file");
}

// Gives the tensors their sizes, and their offsets from the start of the data.
std::string compose_header(std::vector<TensorInfo>& tensors, const Metadata& metadata) {
  json header = json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t end = 0;
  for (TensorInfo& tensor : tensors) {
    if (tensor.name == kMetadataKey) throw HeaderFlaw(tensor, "has a reserved name");
    if (header.contains(tensor.name)) throw HeaderFlaw(tensor, "is named twice");
    tensor.offset = end;
    tensor.bytes = data_bytes(tensor);
    if (tensor.bytes > std::numeric_limits<int64_t>::max() / 2 - end) {
      throw HeaderFlaw(tensor, "ends past the largest possible file");
    }
    end += tensor.bytes;
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error&) {
    throw HeaderFlaw("a name or a metadata value is not UTF-8");
  }
  text.append(-text.size() % 8, ' ');  // Readers that map the file want its data aligned.
  if (std::ssize(text) > kMaxJsonBytes) {
    throw HeaderFlaw("the header exceeds the limit of " + std::to_string(kMaxJsonBytes) + " bytes");
  }
  return text;
}

}  // namespace

std::optional<int> dtype_bits(std::string_view dtype) {
  for (const auto& [name, bits] : kDtypeBits) {
    if (name == dtype) return bits;
  }
  return std::nullopt;
}

std::optional<int64_t> bits_of(std::span<const int64_t> shape, int element_bits) {
  int64_t bits = element_bits;
  for (const int64_t size : shape) {
    // The other sizes of an empty tensor must not overflow either: its strides are made of them.
    if (size < 0 || __builtin_mul_overflow(bits, std::max<int64_t>(size, 1), &bits)) {
      return std::nullopt;
    }
  }
  return std::count(shape.begin(), shape.end(), 0) > 0 ? 0 : bits;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path) {
  const int64_t length = read_header_length(file_);
  const json header = parse_json_object(path, file_.read_text(kLengthBytes, length));
  try {
    for (const auto& entry : header.items()) {
      if (entry.key() == kMetadataKey) {
        metadata_ = parse_metadata(entry.value());
      } else {
        tensors_.push_back(parse_tensor(entry.key(), entry.value()));
      }
    }
    place_tensors(tensors_, kLengthBytes + length, file_);
  } catch (const HeaderFlaw& flaw) {
    refuse_file(path, std::string("has an invalid header: ") + flaw.what(), kGetAgain);
  }
  for (size_t i = 0; i < tensors_.size(); ++i) positions_.emplace(tensors_[i].name, i);
}

const TensorInfo* SafetensorsReader::find(std::string_view name) const {
  const auto position = positions_.find(name);
  return position == positions_.end() ? nullptr : &tensors_[position->second];
}

void SafetensorsReader::read(const TensorInfo& tensor, int64_t byte_offset,
                             std::span<std::byte> into) const {
  if (byte_offset < 0 || std::ssize(into) > tensor.bytes - byte_offset) {
    throw UsageError("cannot read " + std::to_string(into.size()) + " bytes at offset " +
                     std::to_string(byte_offset) + " of tensor " + excerpt(tensor.name) + " in '" +
                     path().string() + "', which has " + std::to_string(tensor.bytes) +
                     "; check its dtype and shape.");
  }
  file_.read(tensor.offset + byte_offset, into);
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::vector<TensorInfo> tensors, const Metadata& metadata,
                                     const Sources& sources)
    : tensors_(std::move(tensors)), file_(path, sources) {
  std::string header;
  try {
    header = compose_header(tensors_, metadata);
  } catch (const HeaderFlaw& flaw) {
    throw UsageError("cannot write '" + path.string() + "': " + flaw.what() +
                     "; change it or leave it out.");
  }
  const uint64_t length = header.size();
  file_.append(std::as_bytes(std::span(&length, 1)));
  file_.append(std::as_bytes(std::span(header)));
  for (TensorInfo& tensor : tensors_) tensor.offset += file_.size();
  total_bytes_ = tensors_.empty() ? file_.size() : tensors_.back().offset + tensors_.back().bytes;
}

void SafetensorsWriter::append(std::span<const std::byte> data) {
  if (const int64_t excess = file_.size() + std::ssize(data) - total_bytes_; excess > 0) {
    throw UsageError("'" + file_.path().string() + "' was given " + std::to_string(excess) +
                     " bytes more than its tensors hold; check their dtypes and shapes.");
  }
  file_.append(data);
}

void SafetensorsWriter::finish() {
  if (const int64_t missing = total_bytes_ - file_.size(); missing > 0) {
    throw UsageError("'" + file_.path().string() + "' lacks " + std::to_string(missing) +
                     " bytes; append every tensor before finish().");
  }
  file_.publish();
}

}  // namespace tessera::files
