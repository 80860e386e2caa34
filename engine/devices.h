#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "tessera/log.h"
#include "zero/comm/ranks.h"

namespace tessera {

/// The GPU of the local rank, or else the CPU, unless the user has chosen.
at::Device choose_device(const std::optional<at::Device>& chosen, int local_rank);

/// The same for the body of a call. A GPU becomes the current one, so that the user's own
/// torch::kCUDA means this rank's.
at::Device claim_device(const std::optional<at::Device>& chosen, zero::Ranks& ranks,
                        const LogSink& log);

}  // namespace tessera
