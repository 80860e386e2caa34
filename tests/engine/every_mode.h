#pragma once

#include "tests/engine/harness/modes.h"

namespace tessera::testing {

/// `for_each_stage_and_offload`, and also NVMe and the accelerator without offload.
inline void for_every_mode(const std::function<void(const Mode&)>& body, int accumulation = 1,
                           at::ScalarType dtype = at::kFloat) {
  for_each_stage_and_offload(body, accumulation, dtype);
  const auto also = [&](std::vector<int> stages, Offload offload, Place place) {
    for_each({std::move(stages), {offload}, {place}, {accumulation}, {dtype}}, body);
  };
  also({0, 3}, Offload::none, Place::early);
  also({1, 2}, Offload::nvme, Place::cpu);
  also({3}, Offload::nvme, Place::early);
}

}  // namespace tessera::testing
