#include "zero/pending_weights.h"

#include <mutex>
#include <unordered_map>
#include <utility>

#include "zero/comm/backends/host_transport.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {

struct PendingWeights::Entry {
  const Unit& unit;
  at::Tensor memory;  ///< Undefined once it is shown.
  offload::Event ready;
  HostTransport& transport;
};

/// Of the whole process, as the watcher of operators is.
struct PendingWeights::Registry {
  void show(Entry& entry) {
    if (!entry.memory.defined()) return;
    for (const Parameter* parameter : entry.unit.parameters) {
      parameter->bind(entry.memory);
      for (const c10::StorageImpl* each : parameter->storages()) hidden.erase(each);
    }
    entry.memory.reset();
  }

  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Entry>> hidden;
};

PendingWeights::Registry& PendingWeights::registry() {
  static auto* const instance = new Registry;  // An engine may be a global.
  return *instance;
}

PendingWeights::PendingWeights(HostTransport& transport) : transport_(transport) {}

PendingWeights::~PendingWeights() { show_all(); }

void PendingWeights::hide(Unit& unit, offload::Event ready) {
  const std::shared_ptr<Entry>& entry = entries_.emplace_back(std::make_shared<Entry>(
      Entry{unit, unit.weights()[unit.whole()], std::move(ready), transport_}));
  const std::lock_guard lock(registry().mutex);
  for (const Parameter* parameter : unit.parameters) {
    parameter->unbind(
        "The weight \"" + parameter->name +
        "\" is still being updated, since tessera.overlap_update or super_offload is on. Operators "
        "wait for it inside Engine::forward, and after Engine::step on its thread. For any other "
        "use, such as of its pointer, call Engine::wait_for_update first.");
    for (const c10::StorageImpl* each : parameter->storages()) registry().hidden[each] = entry;
  }
}

void PendingWeights::watch() const {
  if (!entries_.empty()) watch_operators(&on_operator);
}

void PendingWeights::show_all() {
  const std::lock_guard lock(registry().mutex);
  for (const auto& entry : std::exchange(entries_, {})) registry().show(*entry);
}

bool PendingWeights::on_operator(const OperatorCall& call) {
  Registry& all = registry();
  std::unique_lock lock(all.mutex);
  if (all.hidden.empty()) return false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*written*/) {
    if (!tensor.has_storage()) return;
    const auto found = all.hidden.find(tensor.storage().unsafeGetStorageImpl());
    if (found == all.hidden.end()) return;
    const std::shared_ptr<Entry> entry = found->second;
    lock.unlock();
    // On the host, which makes the weights right for every stream. The host has to wait for the
    // CPU's part anyway, and that is nearly all of it.
    const PauseInterception pause;
    entry->ready.wait();
    entry->transport.require_connection();  // The event of an aborted all-gather passes too.
    lock.lock();
    all.show(*entry);
  });
  return !all.hidden.empty();
}

}  // namespace tessera::zero
