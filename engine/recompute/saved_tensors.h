#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace tessera {

/// Gives back a tensor that autograd saved, when backward needs it. Autograd destroys it when it
/// would have freed the tensor.
using Unpack = std::function<at::Tensor()>;
/// Takes a tensor that autograd is saving, without its history.
using Pack = std::function<Unpack(const at::Tensor&)>;

/// While it lives, the tensors that this thread saves for backward go to `pack`, but for those that
/// a backward pass itself saves. The innermost scope wins, and an empty `pack` means no hooks.
/// Autograd does not check packed tensors for changes in place.
class SavedTensorHooks {
 public:
  explicit SavedTensorHooks(Pack pack);
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;
  ~SavedTensorHooks();

 private:
  Pack pack_;
  const Pack* outer_;
};

}  // namespace tessera
