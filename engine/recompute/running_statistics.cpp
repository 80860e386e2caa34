#include "engine/recompute/running_statistics.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera {
namespace {

struct Snapshot {
  // Through an alias with a version of its own, so that autograd does not mind the undoing.
  explicit Snapshot(const at::Tensor& tensor)
      : target(tensor.variable_data()), values(target.clone()) {}

  at::Tensor target;
  at::Tensor values;
};

struct UndoLog {
  std::vector<Snapshot> snapshots;
  // BatchNorm counts its batch just before it normalises it, and nothing else marks that counter.
  std::optional<Snapshot> last_counter;
};

thread_local UndoLog* undo_log = nullptr;

void note_normalisation(c10::ArrayRef<const c10::IValue> arguments) {
  // Both operators start: input, weight, bias, running_mean, running_var, whether to update them.
  if (!arguments[5].toBool()) return;
  for (const c10::IValue& statistic : arguments.slice(3, 2)) {
    if (statistic.isTensor() && statistic.toTensor().defined()) {
      undo_log->snapshots.emplace_back(statistic.toTensor());
    }
  }
  if (auto counter = std::exchange(undo_log->last_counter, std::nullopt)) {
    undo_log->snapshots.push_back(*counter);
  }
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (undo_log == nullptr) return nullptr;  // Threads that work for this one inherit the callback.
  const std::string_view name = call.name();
  if (name == "aten::batch_norm" || name == "aten::instance_norm") {
    note_normalisation(call.inputs());
  } else if (name == "aten::add_") {
    const at::Tensor& self = call.inputs()[0].toTensor();
    if (self.dim() == 0 && self.scalar_type() == at::kLong) undo_log->last_counter.emplace(self);
  }
  return nullptr;
}

}  // namespace

void keeping_running_statistics(const std::function<void()>& fn) {
  UndoLog log;
  {
    const at::CallbackHandle callback =
        at::addThreadLocalCallback(at::RecordFunctionCallback(&before_operator)
                                       .needsInputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
    const auto stop = c10::make_scope_exit([callback, outer = std::exchange(undo_log, &log)] {
      undo_log = outer;
      at::removeCallback(callback);
    });
    fn();
  }
  for (auto snapshot = log.snapshots.rbegin(); snapshot != log.snapshots.rend(); ++snapshot) {
    snapshot->target.copy_(snapshot->values);
  }
}

}  // namespace tessera
