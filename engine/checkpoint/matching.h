#pragma once

#include <optional>
#include <string>

#include "engine/checkpoint/reader.h"
#include "engine/forms.h"
#include "engine/inventory.h"

// Which of a file's tensors goes into which of the model's, on every route by which weights come
// in. Each function names `source` in its `FileError`, and changes nothing of the model.
namespace tessera::checkpoints {

/// What becomes of a second tensor for a tied one, if it differs from the first.
enum class Rivals { refused, left };

/// Takes what `catalogue` has for `tensor` out of it, under all its names.
std::optional<Stored> take_for(const ModelTensor& tensor, Catalogue& catalogue, Rivals rivals,
                               const fs::path& source);

/// Refuses another shape, and values that are not floating-point ones.
void require_fits_parameter(const ModelTensor& parameter, at::IntArrayRef sizes,
                            const Stored& stored, const fs::path& source);

/// The form in which `buffer` takes `stored`, which it verifies. That is the stored one as far as
/// the buffer is an empty placeholder, or has changed in the saved run or, by `changes`, in this.
Form form_for_buffer(const ModelTensor& buffer, Changes changes, const Stored& stored,
                     const fs::path& source);

void require_shape(const std::string& name, at::IntArrayRef sizes, const Stored& stored,
                   const fs::path& source);

}  // namespace tessera::checkpoints
