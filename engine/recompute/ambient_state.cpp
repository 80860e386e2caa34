#include "engine/recompute/ambient_state.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <list>
#include <mutex>
#include <unordered_set>

#include "engine/recompute/autocast.h"
#include "offload/stream_set.h"

namespace tessera {
namespace {

// A function may reach the accelerator through what it captures, with no input there.
std::optional<c10::Device> accelerator_in_use() {
  const std::optional<c10::DeviceType> type = at::getAccelerator();
  if (type != at::kCUDA || at::accelerator::deviceCount() == 0) return std::nullopt;
  const c10::DeviceIndex index = at::accelerator::getDeviceIndex();
  if (!at::detail::getCUDAHooks().hasPrimaryContext(index)) return std::nullopt;
  return c10::Device(*type, index);
}

std::optional<at::Generator> default_generator(c10::Device device) {
  try {
    return at::globalContext().defaultGenerator(device);
  } catch (const c10::Error&) {
    return std::nullopt;  // LibTorch has no way to ask whether a device has one.
  }
}

at::Tensor state_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_states(const std::vector<std::pair<at::Generator, at::Tensor>>& states) {
  for (auto [generator, state] : states) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace

AmbientState::AmbientState(const std::vector<at::Tensor>& inputs)
    : autocast_cache_(at::autocast::is_autocast_cache_enabled()) {
  std::unordered_set<c10::Device> devices{at::kCPU, accelerator_in_use().value_or(at::kCPU)};
  for (const at::Tensor& input : inputs) {
    if (input.defined()) devices.insert(input.device());
  }
  for (const c10::Device device : devices) {
    if (const auto generator = default_generator(device)) {
      generators_.emplace_back(*generator, state_of(*generator));
    }
    if (const auto stream = offload::current_stream(device)) streams_.push_back(*stream);
    const c10::DeviceType type = device.type();
    if (!at::autocast::is_autocast_available(type)) continue;
    autocast_.emplace_back(type, std::nullopt);
    if (at::autocast::is_autocast_enabled(type)) {
      autocast_.back().second = at::autocast::get_autocast_dtype(type);
    }
  }
}

void AmbientState::run(const std::function<void()>& fn) {
  ends_.clear();
  for (const c10::Stream& stream : streams_) ends_.emplace_back(stream.device_type());
  std::list<c10::StreamGuard> on_streams(streams_.begin(), streams_.end());
  auto present = generators_;
  for (auto& [generator, state] : present) state = state_of(generator);
  std::list<AutocastScope> scopes;
  const auto restore = c10::make_scope_exit([&] {
    while (!scopes.empty()) scopes.pop_back();
    while (!on_streams.empty()) on_streams.pop_back();
    set_states(present);
  });
  set_states(generators_);
  for (const auto& [type, dtype] : autocast_) scopes.emplace_back(type, dtype, autocast_cache_);
  fn();
}

void AmbientState::join() {
  for (size_t i = 0; i < ends_.size(); ++i) {
    const c10::Stream current = *offload::current_stream(streams_[i].device());
    if (current == streams_[i]) continue;
    ends_[i].recordOnce(streams_[i]);
    ends_[i].block(current);
  }
}

}  // namespace tessera
