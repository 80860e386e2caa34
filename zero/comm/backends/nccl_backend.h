#pragma once

#include <memory>

#include "zero/comm/backends/host_transport.h"
#include "zero/comm/group.h"

namespace tessera::zero {

/// NCCL between the ranks of `transport`, for the memory of one GPU each. Collective, under `tag`,
/// and blocks until all ranks are connected. Returns null on every rank if one of them has no NCCL.
std::unique_ptr<Group> connect_nccl(HostTransport& transport, at::Device device, int tag);

}  // namespace tessera::zero
