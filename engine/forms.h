#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <vector>

#include "zero/comm/message.h"
#include "zero/comm/sequencer.h"

namespace tessera {

/// A buffer's shape and dtype, which may differ between ranks and change in a run.
struct Form {
  static Form of(const at::Tensor& tensor) { return {tensor.sizes().vec(), tensor.scalar_type()}; }
  bool operator==(const Form&) const = default;

  std::vector<int64_t> sizes;
  at::ScalarType dtype = at::kFloat;
};

/// Makes `buffer` one that a tensor of that form can be copied into. Its values may be lost.
inline void reform(const at::Tensor& buffer, const Form& form) {
  if (Form::of(buffer) == form && buffer.is_non_overlapping_and_dense()) return;
  buffer.set_data(at::empty(form.sizes, buffer.options().dtype(form.dtype)));
}

/// For the body of a call. Rank 0's.
inline std::vector<Form> forms_of_rank_0(zero::Sequencer& sequencer, std::vector<Form> forms) {
  std::string own;
  for (const Form& form : forms) own += zero::pack(form.sizes, form.dtype);
  const zero::Ballots ballots = sequencer.meet("the forms of the buffers", own);
  std::string_view first = ballots[0];
  for (Form& form : forms) {
    zero::extract(first, form.sizes);
    zero::extract(first, form.dtype);
  }
  return forms;
}

}  // namespace tessera
