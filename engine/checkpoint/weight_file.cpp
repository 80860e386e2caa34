#include "engine/checkpoint/weight_file.h"

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/reader.h"
#include "engine/files/tensors.h"
#include "tessera/error.h"

namespace tessera::checkpoints {

void note_changes(files::Metadata& metadata, const std::string& name, Changes changes) {
  if (changes.resized) metadata[kResizedKey + name] = "true";
  if (changes.retyped) metadata[kRetypedKey + name] = "true";
}

void spare_checkpoints(const std::filesystem::path& output) {
  if (!is_own_file(output)) return;
  files::refuse_file(output, "is a part of the checkpoint, or of another",
                     "export under another name");
}

void require_float(at::ScalarType dtype) {
  if (at::isFloatingType(dtype) && c10::elementSize(dtype) > 1) return;
  throw UsageError(
      c10::str("weights cannot be written as ", dtype, "; choose Double, Float, Half or BFloat16"));
}

void append_as(files::SafetensorsWriter& writer, const std::string& name, const at::Tensor& values,
               at::ScalarType dtype) {
  const at::Tensor cast = values.to(dtype).contiguous();
  if (dtype == at::kHalf &&
      cast.isinf().sum().item<int64_t>() > values.isinf().sum().item<int64_t>()) {
    throw UsageError("\"" + name +
                     "\" has values past the range of fp16; write it as bf16 or fp32");
  }
  writer.append(files::bytes_of(cast));
}

}  // namespace tessera::checkpoints
