#include "zero/parameter.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "zero/intercept/intercept.h"

namespace tessera::zero {

Parameter::Parameter(std::string own_name, at::Tensor handle)
    : name(std::move(own_name)),
      tensor(std::move(handle)),
      sizes(tensor.sizes().vec()),
      strides(tensor.is_non_overlapping_and_dense()
                  ? tensor.strides().vec()
                  : at::infer_dense_strides(tensor.sizes(), tensor.strides())),
      absence_(
          "The weight \"" + name +
          "\" is sharded at ZeRO stage 3, and this rank does not hold it now. Use it through "
          "operators inside Engine::forward, or inside Engine::with_gathered. To get whole "
          "weights, call Engine::state_dict, or end training with Engine::destroy. In a training "
          "loop, replace loss.backward() by engine.backward(loss), and optimizer->step() by "
          "Engine::step.") {}

bool Parameter::is_in_order(const at::Tensor& whole) const {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && whole.stride(static_cast<int64_t>(i)) != strides[i]) return false;
  }
  return true;
}

at::Tensor Parameter::flatten(const at::Tensor& whole) const {
  const at::Tensor values = whole.detach();
  if (is_in_order(whole)) return values.as_strided({values.numel()}, {1});
  at::Tensor flat = at::empty({values.numel()}, values.options());
  shape(flat).copy_(values);
  return flat;
}

at::Tensor Parameter::shape(const at::Tensor& flat) const {
  return flat.as_strided(sizes, strides);
}

at::Tensor Parameter::vacant(const at::TensorOptions& options, const std::string& message) const {
  return vacant_tensor(sizes, strides, options, message);
}

at::Tensor Parameter::new_home(const at::TensorOptions& options) const {
  at::Tensor home = vacant(options, absence_);
  home.storage().set_nbytes(reach * home.itemsize());
  return home;
}

void Parameter::take_over(const at::TensorOptions& options, bool keep_storage) {
  const bool suits = tensor.dtype() == options.dtype() && tensor.device() == options.device() &&
                     tensor.strides() == at::IntArrayRef(strides) && tensor.storage_offset() == 0 &&
                     tensor.storage().nbytes() == reach * tensor.itemsize();
  tensor.mutable_grad().reset();
  if (!keep_storage || !suits) tensor.set_data(new_home(options));
  home_ = tensor.variable_data();
  unbind();
}

bool Parameter::has_moved() const {
  return tensor.storage().unsafeGetStorageImpl() != &storage() ||
         tensor.sizes() != at::IntArrayRef(sizes) || !is_in_order(tensor);
}

void Parameter::leave_aliases() {
  std::erase_if(followers_, [](const c10::Storage& each) { return each.use_count() == 1; });
  if (home_.storage().use_count() == 1) return;
  const c10::InferenceMode for_training(false);
  const at::Tensor next = new_home(home_.options());
  if (is_vacant(storage())) {
    followers_.push_back(home_.storage());
  } else {
    const at::Tensor copy = home_.as_strided({reach}, {1}).clone();
    occupy(*next.storage().unsafeGetStorageImpl(), storage().set_data_ptr(shared_pointer(copy, 0)));
  }
  home_ = next;
}

bool Parameter::has_moved_to_shards() const {
  c10::StorageImpl* now = tensor.storage().unsafeGetStorageImpl();
  return is_vacant(*now) ||
         std::ranges::count(followers_, now, &c10::Storage::unsafeGetStorageImpl) > 0;
}

void Parameter::bind(const at::Tensor& memory) const {
  for (c10::StorageImpl* each : storages()) occupy(*each, shared_pointer(memory, range.begin));
}

void Parameter::unbind(const std::string& message) const {
  for (c10::StorageImpl* each : storages()) vacate(*each, message);
}

c10::SmallVector<c10::StorageImpl*, 2> Parameter::storages() const {
  c10::SmallVector<c10::StorageImpl*, 2> all;
  for (const c10::Storage& each : followers_) all.push_back(each.unsafeGetStorageImpl());
  all.push_back(&storage());
  return all;
}

}  // namespace tessera::zero
