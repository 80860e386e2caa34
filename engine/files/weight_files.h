#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/files/safetensors.h"

namespace tessera::files {

/// A model's weights in one or several safetensors files. Several threads may read at once.
class WeightFiles {
 public:
  /// Opens a safetensors file, an index (*.json), or a folder: by its *.safetensors.index.json
  /// if it has one, else all its *.safetensors files. Throws FileError on any flaw.
  explicit WeightFiles(const std::filesystem::path& path);

  /// Sorted.
  std::vector<std::string> names() const;
  /// Null if no file has such a tensor.
  const TensorInfo* find(std::string_view name) const;
  /// Of the file that has this tensor.
  const Metadata& metadata_beside(const std::string& name) const;

  /// Fills `into` from the tensor's data, starting `byte_offset` into it.
  void read(std::string_view name, int64_t byte_offset, std::span<std::byte> into) const;

 private:
  void add_file(const std::filesystem::path& file);
  void add_folder(const std::filesystem::path& folder);
  void add_index(const std::filesystem::path& index);

  std::filesystem::path path_;
  std::vector<SafetensorsReader> readers_;
  std::map<std::string, size_t, std::less<>> reader_of_;
};

}  // namespace tessera::files
