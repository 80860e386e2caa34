#include "tessera/recompute.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "engine/recompute/ambient_state.h"
#include "engine/recompute/recomputing.h"
#include "engine/recompute/running_statistics.h"
#include "engine/recompute/saved_tensors.h"
#include "tessera/error.h"

// The first run builds the ordinary graph, but its nodes keep an empty slot for each tensor that
// they save. When backward first finds one empty, a second run saves the same tensors in the same
// order, and so fills them all. Its own graph is thrown away.
namespace tessera {
namespace {

using detail::Tensors;

thread_local bool recomputing = false;

// Tells whether a tensor was changed in place, without keeping its memory.
class VersionWatch {
 public:
  explicit VersionWatch(const at::Tensor& tensor)
      : counter_(torch::autograd::impl::version_counter(tensor)),
        version_(counter_.current_version()) {}

  void require_unchanged(const char* what) const {
    if (counter_.current_version() == version_) return;
    throw UsageError(std::string("checkpoint: ") + what +
                     " was changed in place before backward needed it; change a clone instead.");
  }

 private:
  c10::VariableVersion counter_;
  uint32_t version_;
};

class KeptInput {
 public:
  // A SavedVariable, so that an enclosing checkpoint drops it like any activation.
  KeptInput(const at::Tensor& input, const CheckpointOptions& options)
      : watch_(input),
        device_(input.device()),
        requires_grad_(input.requires_grad()),
        saved_(input.tensor_data().to(options.inputs_on_host ? at::kCPU : device_),
               /*is_output=*/false) {}

  at::Tensor restore() const {
    watch_.require_unchanged("an input");
    return saved_.unpack().to(device_).tensor_data().set_requires_grad(requires_grad_);
  }

 private:
  VersionWatch watch_;
  c10::Device device_;
  bool requires_grad_;
  torch::autograd::SavedVariable saved_;
};

struct Slot {
  explicit Slot(const at::Tensor& saved)
      : watch(saved), numel(saved.numel()), dtype(saved.scalar_type()), tensor(saved) {}

  VersionWatch watch;
  int64_t numel;
  c10::ScalarType dtype;
  at::Tensor tensor;
};

// One call of `checkpoint`. The nodes of its graph own it, and each owns its slots.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(const CheckpointOptions& options, const Tensors& inputs,
                std::function<void(const Tensors&)> rerun)
      : ambient_(inputs), rerun_(std::move(rerun)) {
    for (const at::Tensor& input : inputs) {
      auto& kept = inputs_.emplace_back();
      // An inference tensor has no version, and autograd refuses to save it.
      if (input.defined()) kept.emplace(input.is_inference() ? input.clone() : input, options);
    }
  }

  // The slots stay full until it returns, since the function may itself take gradients.
  void run_first(const std::function<void()>& fn) {
    const SavedTensorHooks hooks([this](const at::Tensor& saved) -> Unpack {
      auto slot = std::make_shared<Slot>(saved);
      slots_.push_back(slot);
      return [self = shared_from_this(), slot] { return self->take(*slot); };
    });
    fn();
    for (const auto& weak : slots_) {
      if (const auto slot = weak.lock()) slot->tensor.reset();
    }
    first_run_over_ = true;
  }

 private:
  at::Tensor take(Slot& slot) {
    const std::lock_guard lock(mutex_);  // Each device has a backward thread.
    if (first_run_over_ && !slot.tensor.defined()) refill();
    ambient_.join();  // This node may run on another stream than the function began on.
    slot.watch.require_unchanged("a weight or an activation of the function");
    return first_run_over_ ? std::exchange(slot.tensor, {}) : slot.tensor;
  }

  void refill() {
    ambient_.run([&] {
      Tensors inputs;
      for (const auto& kept : inputs_) inputs.push_back(kept ? kept->restore() : at::Tensor());
      run_again(inputs);
    });
  }

  void run_again(const Tensors& inputs) {
    size_t next = 0;
    const SavedTensorHooks hooks([&](const at::Tensor& saved) -> Unpack {
      fill(next++, saved);
      return [saved] { return saved; };
    });
    const at::AutoGradMode with_grad(true);
    const auto finish =
        c10::make_scope_exit([outer = std::exchange(recomputing, true)] { recomputing = outer; });
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): a scope exit there takes it back.
    keeping_running_statistics([&] { rerun_(inputs); });
    require_same_work(next == slots_.size());
  }

  void fill(size_t index, const at::Tensor& saved) {
    require_same_work(index < slots_.size());
    if (const auto slot = slots_[index].lock()) {
      require_same_work(saved.numel() == slot->numel && saved.scalar_type() == slot->dtype);
      slot->tensor = saved;
    }
  }

  static void require_same_work(bool same) {
    if (same) return;
    throw UsageError(
        "checkpoint: the function did different work when backward ran it again. Pass what varies "
        "as an input or capture it by value, and call train() or eval() only after backward.");
  }

  AmbientState ambient_;
  std::function<void(const Tensors&)> rerun_;
  std::vector<std::optional<KeptInput>> inputs_;
  std::vector<std::weak_ptr<Slot>> slots_;
  bool first_run_over_ = false;
  std::mutex mutex_;
};

}  // namespace

bool is_recomputing() { return recomputing; }

void detail::checkpoint(const CheckpointOptions& options, const Tensors& inputs,
                        const std::function<void(const Tensors&)>& first_run,
                        std::function<void(const Tensors&)> rerun) {
  if (!at::GradMode::is_enabled()) return first_run(inputs);
  const auto recomputation = std::make_shared<Recomputation>(options, inputs, std::move(rerun));
  recomputation->run_first([&] { first_run(inputs); });
}

}  // namespace tessera
