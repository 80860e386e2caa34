#pragma once

#include <span>

#include "engine/optim/optimizer_spec.h"
#include "zero/comm/ranks.h"

// What the ranks compare in `initialize`. Each function is for use inside a collective call, and
// throws a `PeerError` on every rank that names the first difference.
namespace tessera {

/// Paths that may be each machine's own are left out.
void compare_configs(zero::Ranks& ranks, const Config& config);

/// The tensors, the device, and what is known of the optimizers before they are built.
void compare_setups(zero::Ranks& ranks, const Model& model,
                    std::span<const optim::OptimizerSpec> specs, at::Device device,
                    const LogSink& log);

/// Makes the spec's factory, if it has one, compare the class of what it builds. That decides
/// which collectives follow.
void compare_once_built(zero::Ranks& ranks, optim::OptimizerSpec& spec);

/// An opaque object may have copied its rank's own weights, which rank 0's are about to replace.
void warn_of_private_copies(zero::Ranks& ranks, const Model& model,
                            const optim::OptimizerSpec& spec, const LogSink& log);

}  // namespace tessera
