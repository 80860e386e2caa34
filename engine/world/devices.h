#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "tessera/log.h"
#include "zero/comm/ranks.h"

namespace tessera {

/// The GPU of the local rank, or else the CPU, unless the user has chosen.
at::Device choose_device(const std::optional<at::Device>& chosen, int local_rank);

/// The same inside a collective call. A GPU becomes the current one, so that the user's own
/// torch::kCUDA means this rank's. Every rank throws `UsageError` if one has no GPU of its own, and
/// warns if one lacks the CUDA kernels or NCCL.
at::Device claim_device(const std::optional<at::Device>& chosen, zero::Ranks& ranks,
                        const LogSink& log);

/// For a program's `--ranks`, before it starts them. Throws `UsageError` if they would share a GPU.
void require_gpu_for_each(int ranks);

}  // namespace tessera
