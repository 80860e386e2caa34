#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/files/file.h"

namespace tessera::files {

inline constexpr size_t kMaxDimensions = 64;

/// Of one element. Nothing for a dtype that the format lacks.
std::optional<int> dtype_bits(std::string_view dtype);

/// Of a whole tensor. Nothing for a negative size, or past 63 bits.
std::optional<int64_t> bits_of(std::span<const int64_t> shape, int element_bits);

struct TensorInfo {
  std::string name;
  std::string dtype;  ///< As the format spells it: "F32", "BF16", "I64", "BOOL", ...
  std::vector<int64_t> shape;
  int64_t offset = 0;  ///< From the start of the file.
  int64_t bytes = 0;
};

using Metadata = std::map<std::string, std::string>;

/// Reads parts of a safetensors file. Several threads may read at once.
class SafetensorsReader {
 public:
  /// Checks the whole header against the file's size, and throws FileError on any flaw.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  /// In the order of their data.
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  /// Null if the file has no such tensor.
  const TensorInfo* find(std::string_view name) const;
  const Metadata& metadata() const { return metadata_; }

  /// Fills `into` from the tensor's data, starting `byte_offset` into it.
  void read(const TensorInfo& tensor, int64_t byte_offset, std::span<std::byte> into) const;

 private:
  InputFile file_;
  std::vector<TensorInfo> tensors_;
  std::map<std::string, size_t, std::less<>> positions_;
  Metadata metadata_;
};

/// Streams a safetensors file to disk. It appears under `path`, replacing an older one, only when
/// finish() succeeds; an unfinished file is removed.
class SafetensorsWriter {
 public:
  /// Takes each tensor's name, dtype and shape, in the order in which the data will come.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorInfo> tensors,
                    const Metadata& metadata = {}, const Sources& sources = {});

  /// With `offset` and `bytes` filled in.
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

  /// Adds the next bytes. A piece may end anywhere, inside a tensor too.
  void append(std::span<const std::byte> data);

  /// Checks that all data came, and makes the file durable.
  void finish();

 private:
  std::vector<TensorInfo> tensors_;
  OutputFile file_;
  int64_t total_bytes_ = 0;
};

}  // namespace tessera::files
