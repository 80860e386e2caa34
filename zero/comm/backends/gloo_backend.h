#pragma once

#include <memory>

#include "zero/comm/backends/host_transport.h"
#include "zero/comm/group.h"

namespace tessera::zero {

/// Gloo between the ranks of `transport`, for host memory. It is slower than the transport's own
/// exchanges, but lets CPUs test the code that drives NCCL. Collective, under `tag`.
std::unique_ptr<Group> connect_gloo(HostTransport& transport, int tag);

}  // namespace tessera::zero
