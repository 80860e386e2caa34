#include "tessera/world.h"

#include <algorithm>
#include <array>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "engine/world/environment.h"
#include "engine/world/world_access.h"
#include "tessera/error.h"
#include "zero/comm/sockets.h"

namespace tessera {
namespace {

/// One of the user's collectives, on a contiguous copy of `tensor`, which it returns. The copy
/// stays on the device if every rank's is on that of one engine. Whatever is wrong with the tensor
/// shows before anything moves, and the ranks compare its dtype, its shape and `detail`.
at::Tensor collective(const World& world, const char* name, const at::Tensor& tensor,
                      const std::string& detail, const std::function<void(at::Tensor&)>& run) {
  zero::Ranks& ranks = WorldAccess::ranks(world);
  zero::Call call{.name = name, .end = zero::Call::End::unconfirmed};
  const bool dense = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested();
  if (dense) call.detail = c10::str(" of ", tensor.scalar_type(), tensor.sizes(), detail);
  call.check = [&] {
    if (!dense) throw UsageError(c10::str(name, ": the tensor must be defined and dense"));
  };
  at::Tensor copy;
  const auto make_copy = [&] {
    const std::optional<size_t> stream = ranks.stream_number(tensor.device());
    const at::Device device = stream ? tensor.device() : at::kCPU;
    copy = at::empty(tensor.sizes(), at::dtype(tensor.dtype()).device(device));
    copy.copy_(tensor.detach());
    return stream;
  };
  ranks.order().call(call, make_copy, [&](const std::vector<std::optional<size_t>>& streams) {
    ranks.order().run_agreed(name, [&] {
      if (zero::first_different(streams) != 0) copy = copy.cpu();
      run(copy);
    });
  });
  return copy;
}

void overwrite(const at::Tensor& tensor, const at::Tensor& values) {
  // Such as a loss from an evaluation, which only that mode may change.
  const c10::InferenceMode mode(tensor.is_inference());
  tensor.detach().copy_(values);
}

template <class ProcessGroup>
World through_group(ProcessGroup& group, at::Device device, const WorldOptions& options) {
  const auto broadcast = [&](void* data, size_t bytes) {
    const at::Tensor host = at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte);
    std::vector<at::Tensor> tensors{host.to(device)};
    group.broadcast(tensors)->wait();
    host.copy_(tensors[0]);
  };
  return World::from_broadcast(group.getRank(), group.getSize(), broadcast, options);
}

bool is_of_this_machine(const std::string& address) {
  try {
    return zero::is_loopback(address) || zero::address_facing(address) == address;
  } catch (const UsageError&) {
    return false;  // There is no route to it.
  }
}

/// Where the others look for this process. MASTER_ADDR may be that of a larger job's first machine.
std::string name_for_peers() {
  const std::optional<std::string> named = variable("MASTER_ADDR");
  if (!named) return zero::host_name();
  try {
    return is_of_this_machine(zero::address_of(*named)) ? *named : zero::host_name();
  } catch (const UsageError&) {
    return *named;  // Connecting reports it, on every rank.
  }
}

/// Of the tensors that a group takes. With no index, it is the thread's current one.
template <class ProcessGroup>
at::Device device_for(const ProcessGroup& group) {
  return group.getBackendName() == "nccl" ? group.getBoundDeviceId().value_or(at::kCUDA) : at::kCPU;
}

}  // namespace

zero::Ranks& WorldAccess::ranks(const World& world) {
  if (!world.ranks_) throw UsageError("this World has been moved from; pass a copy of it instead");
  return *world.ranks_;
}

const World*& WorldAccess::in_forward() {
  thread_local const World* world = nullptr;
  return world;
}

World::World(std::shared_ptr<zero::Ranks> ranks) : ranks_(std::move(ranks)) {}

World World::from_environment(const WorldOptions& options) {
  // Never destroyed, since a global may still use it. Its ranks end NCCL in time by themselves.
  static const World* const world = [&] {
    Launch launch = launch_from_environment();
    launch.rendezvous.timeout = options.timeout;
    launch.rendezvous.shared_memory = options.shared_memory;
    return new World(WorldAccess::connect(launch.rendezvous, launch.local_rank));
  }();
  if (options.timeout != WorldOptions().timeout)
    world->ranks_->transport().set_timeout(options.timeout);
  return *world;
}

World World::single_process() { return WorldAccess::connect({}); }

World World::from_group(c10d::ProcessGroup& group, const WorldOptions& options) {
  // Its name is only that of its default backend, and it may have none.
  const std::vector<at::Device> served = group.getDeviceTypes();
  if (served.empty()) return through_group(group, device_for(group), options);
  if (std::ranges::any_of(served, &at::Device::is_cpu))
    return through_group(group, at::kCPU, options);
  return through_group(group, group.getBoundDeviceId().value_or(served.front()), options);
}

World World::from_group(c10d::Backend& group, const WorldOptions& options) {
  return through_group(group, device_for(group), options);
}

World World::from_broadcast(int rank, int size,
                            const std::function<void(void* data, size_t bytes)>& broadcast,
                            const WorldOptions& options) {
  if (rank < 0 || rank >= size || !broadcast) {
    throw UsageError(c10::str("World::from_broadcast: got rank ", rank, " of ", size,
                              "; pass a rank from 0 to size - 1, and a function that broadcasts"));
  }
  return WorldAccess::connect({.rank = rank,
                               .size = size,
                               .host = name_for_peers(),
                               .broadcast = broadcast,
                               .timeout = options.timeout,
                               .shared_memory = options.shared_memory});
}

int World::rank() const { return WorldAccess::ranks(*this).rank(); }
int World::size() const { return WorldAccess::ranks(*this).size(); }
int World::local_rank() const { return WorldAccess::ranks(*this).local_rank(); }
int World::local_size() const { return WorldAccess::ranks(*this).local_size(); }

void World::all_reduce(const at::Tensor& tensor, ReduceOp op) const {
  constexpr std::array<const char*, 4> kNames = {" (sum)", " (mean)", " (min)", " (max)"};
  if (op == ReduceOp::mean && tensor.defined() &&
      at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) {
    throw UsageError("World::all_reduce: a mean needs a floating-point tensor; convert it, or sum");
  }
  overwrite(tensor,
            collective(*this, "World::all_reduce", tensor, kNames.at(static_cast<size_t>(op)),
                       [&](at::Tensor& copy) { ranks_->all_reduce(copy, op); }));
}

double World::all_reduce(double value, ReduceOp op) const {
  all_reduce(at::from_blob(&value, {}, at::kDouble), op);
  return value;
}

at::Tensor World::all_gather(const at::Tensor& tensor) const {
  const auto gather = [&](at::Tensor& copy) {
    at::DimVector shape(copy.sizes());
    shape.insert(shape.begin(), size());
    const at::Tensor rows = copy.new_empty(shape);
    rows[rank()].copy_(copy);
    ranks_->run(rows.device(), [&](zero::Group& group) { group.all_gather(rows); });
    copy = rows;
  };
  const at::Tensor all = collective(*this, "World::all_gather", tensor, "", gather);
  return all.to(tensor.device());
}

void World::broadcast(const at::Tensor& tensor, int root) const {
  if (root < 0 || root >= size()) {
    throw UsageError(c10::str("World::broadcast: there is no rank ", root,
                              "; pass a root from 0 to ", size() - 1));
  }
  const at::Tensor values =
      collective(*this, "World::broadcast", tensor, c10::str(" from rank ", root),
                 [&](at::Tensor& copy) { ranks_->broadcast(copy, root); });
  if (rank() != root) overwrite(tensor, values);
}

void World::barrier() const {
  WorldAccess::ranks(*this).order().call(
      {.name = "World::barrier", .end = zero::Call::End::unconfirmed}, [] {});
}

}  // namespace tessera
