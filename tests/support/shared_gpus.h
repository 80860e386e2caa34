#pragma once

#include <torch/cuda.h>

#include <cstdlib>
#include <string>

namespace tessera::testing {

/// NCCL lets ranks share a GPU only if it takes them for different machines.
inline void let_ranks_share_gpus(int rank, int ranks) {
  if (ranks <= static_cast<unsigned char>(torch::cuda::device_count())) return;
  setenv("NCCL_HOSTID", ("rank" + std::to_string(rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

}  // namespace tessera::testing
