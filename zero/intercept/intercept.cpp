#include "zero/intercept/intercept.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <utility>

namespace tessera::zero {
namespace {

// LibTorch reserves this key for an out-of-tree Python package, and registers nothing on it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

std::atomic<OperatorHandler> default_handler = nullptr;
thread_local OperatorHandler thread_handler = nullptr;
std::atomic<OperatorWatcher> the_watcher = nullptr;
/// Autograd's threads have the key, but neither of these.
thread_local bool is_watched = false;
thread_local int intercepting_scopes = 0;

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const OperatorCall call{.op = op, .keys = keys, .stack = *stack};
  const OperatorWatcher watcher = the_watcher.load();
  if (watcher != nullptr && !watcher(call) && is_watched && intercepting_scopes == 0) {
    c10::impl::tls_set_dispatch_key_included(kKey, false);
  }
  const OperatorHandler handler =
      thread_handler != nullptr ? thread_handler : default_handler.load();
  if (handler != nullptr) {
    handler(call);
  } else {
    call.proceed();
  }
}

void register_fallback() {
  // Never destroyed: the dispatcher may go first at exit.
  [[maybe_unused]] static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    return made;
  }();
}

// LibTorch before 2.13 can block a storage but not unblock it. An explicit instantiation may name
// a private member, which is the one legal way to the flag.
using Flag = bool c10::StorageImpl::*;
Flag blocked_flag();
template <Flag kFlag>
struct RevealFlag {
  friend Flag blocked_flag() { return kFlag; }
};
template struct RevealFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

void OperatorCall::proceed() const {
  const PauseInterception pause;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), &stack);
}

void OperatorCall::for_each_tensor(
    const std::function<void(const at::Tensor&, bool)>& visit) const {
  const auto& arguments = op.schema().arguments();
  const size_t first = stack.size() - arguments.size();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = arguments[i].alias_info();
    const bool written = alias != nullptr && alias->isWrite();
    const auto visit_value = [&](const c10::IValue& value) {
      if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor(), written);
    };
    const c10::IValue& value = stack[first + i];
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) visit_value(element);
    } else {
      visit_value(value);
    }
  }
}

void set_default_handler(OperatorHandler handler) { default_handler = handler; }

void watch_operators(OperatorWatcher watcher) {
  register_fallback();
  the_watcher = watcher;
  is_watched = true;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

InterceptOperators::InterceptOperators(OperatorHandler handler)
    : outer_(std::exchange(thread_handler, handler)) {
  register_fallback();
  ++intercepting_scopes;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
  c10::impl::tls_set_dispatch_key_excluded(kKey, false);
}

InterceptOperators::~InterceptOperators() {
  --intercepting_scopes;
  thread_handler = outer_;
}

PauseInterception::PauseInterception() : guard_(kKey) {}

void vacate(c10::StorageImpl& storage, const std::string& message) {
  occupy(storage, c10::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

bool is_vacant(c10::StorageImpl& storage) { return storage.*blocked_flag(); }

at::Tensor vacant_tensor(at::IntArrayRef sizes, at::IntArrayRef strides,
                         const at::TensorOptions& options, const std::string& message) {
  const size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(nullptr, options.device()));
  vacate(*storage.unsafeGetStorageImpl(), message);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

c10::DataPtr shared_pointer(const at::Tensor& owner, int64_t offset) {
  void* data = static_cast<std::byte*>(owner.data_ptr()) + offset * owner.element_size();
  const auto drop = [](void* held) { delete static_cast<at::Tensor*>(held); };
  return {data, new at::Tensor(owner), drop, owner.device()};
}

void occupy(c10::StorageImpl& storage, c10::DataPtr memory) {
  storage.*blocked_flag() = false;
  storage.set_data_ptr_noswap(std::move(memory));
}

}  // namespace tessera::zero
