#pragma once

#include <c10/core/Device.h>

#include "zero/comm/channel.h"
#include "zero/comm/mesh.h"

namespace tessera::zero {

/// A transport over NCCL for a CUDA `device`, or an empty one if this build has no NCCL.
///
/// Collective, and blocks until all ranks are connected; `tag` is the channel's own on the mesh.
/// After that, an exchange involves only the ranks that it names, and the host does not wait.
///
/// Severing the mesh ends the exchanges under way, and leaves what they receive undefined.
/// Otherwise LibTorch ends the process a minute after one has failed or outlasted the time-out.
Transport nccl_transport(Mesh& mesh, at::Device device, int tag);

}  // namespace tessera::zero
