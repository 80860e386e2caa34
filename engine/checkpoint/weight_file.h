#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <filesystem>
#include <string>

#include "engine/checkpoint/format.h"
#include "engine/files/safetensors.h"

// What an export of whole weights to one safetensors file needs, from a checkpoint or a live model.
namespace tessera::checkpoints {

/// `transformers` refuses a file without it.
inline const files::Metadata kExportMetadata = {{"format", "pt"}};

/// So that a model that starts afresh takes the buffer as it has become.
void note_changes(files::Metadata& metadata, const std::string& name, Changes changes);

/// Throws `FileError` if `output` is a part of a checkpoint.
void spare_checkpoints(const std::filesystem::path& output);

void require_float(at::ScalarType dtype);

/// So that every tensor is aligned for those who map the file.
void sort_widest_first(auto& tensors, const auto& dtype_of) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [&](const auto& each) { return c10::elementSize(dtype_of(each)); });
}

/// Throws `UsageError` for values that `dtype` cannot hold.
void append_as(files::SafetensorsWriter& writer, const std::string& name, const at::Tensor& values,
               at::ScalarType dtype);

}  // namespace tessera::checkpoints
