#pragma once

#include <span>
#include <vector>

#include "engine/config/settings.h"
#include "engine/freezer.h"
#include "engine/optim/optimizers.h"
#include "zero/shards.h"

namespace tessera {

/// What is yet to be allocated for one parameter.
struct Outlook {
  bool needs_weights = true;
  bool trains = false;
  int state_arrays = 0;
  bool opaque = false;
  bool spread = true;  ///< Otherwise one rank steps all that its opaque optimizer has.
};

/// What is certain before the optimizers exist. They are counted once they do.
std::vector<Outlook> first_outlooks(const Inventory& inventory,
                                    std::span<const optim::Recipe> recipes);
std::vector<Outlook> last_outlooks(zero::Shards& shards, optim::Optimizers& optimizers,
                                   const Freezer& freezer);

/// Throws `UsageError`, with the numbers, if the units cannot fit the host's memory, the device's
/// or the disk. `local_ranks` share the host and its disks. Activations are not counted.
void check_memory(const config::Settings& settings, const zero::Plan& plan,
                  const offload::StoreOptions& store, std::span<const zero::PlannedUnit> units,
                  std::span<const Outlook> outlooks, int local_ranks, int64_t host_bytes_freed);

}  // namespace tessera
