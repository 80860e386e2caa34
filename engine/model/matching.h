#pragma once

#include <optional>
#include <string>

#include "engine/checkpoint/load_plan.h"
#include "engine/model/model.h"
#include "engine/model/tensor_meta.h"

// Which of a file's tensors goes into which of the model's, on every route by which weights come
// in. Each function names `source` in its `FileError`, and changes nothing of the model.
namespace tessera {

/// What becomes of a second tensor for a tied one, if it differs from the first.
enum class TiedConflict { error, ignore };

/// Takes what `catalogue` has for `tensor` out of it, under all its names.
std::optional<checkpoints::Stored> take_for(const ModelTensor& tensor,
                                            checkpoints::Catalogue& catalogue,
                                            TiedConflict conflict,
                                            const std::filesystem::path& source);

/// Refuses another shape, and values that are not floating-point ones.
void require_fits_parameter(const ModelTensor& parameter, at::IntArrayRef sizes,
                            const checkpoints::Stored& stored, const std::filesystem::path& source);

/// The shape and dtype in which `buffer` takes `stored`, which it verifies. That is the stored one
/// as far as the buffer is an empty placeholder, or has changed in the saved run or, by `changes`,
/// in this.
TensorMeta meta_for_buffer(const ModelTensor& buffer, checkpoints::Changes changes,
                           const checkpoints::Stored& stored, const std::filesystem::path& source);

}  // namespace tessera
