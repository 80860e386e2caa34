#pragma once

#include <span>
#include <vector>

#include "engine/config/settings.h"
#include "engine/model/model.h"
#include "engine/optim/optimizer_spec.h"
#include "zero/shards.h"

// From the config and the model to the typed options of the layers below.
namespace tessera {

at::ScalarType scalar_type(config::Dtype dtype);

/// A model with an fp64 parameter trains in the dtypes that it has. Throws `UsageError` if the
/// config asks for 16 bits.
void adopt_fp64(const Model& model, config::PrecisionSettings& precision, const LogSink& log);

/// What the model computes in. Where fp64 and fp32 are mixed, that of most of its weights.
at::ScalarType main_dtype(const Model& model, const config::PrecisionSettings& precision);

struct ShardingPlan {
  zero::Plan plan;
  std::vector<zero::ParameterSpec> parameters;
  std::vector<zero::PlannedUnit> units;
  offload::OffloadOptions offload;  ///< Without `spans`.
};

/// Opens the swap files, if there are any, and allocates nothing. `flat` is by parameter. `threads`
/// is that of `EngineOptions`.
ShardingPlan plan_sharding(const config::Settings& settings, const Model& model,
                           std::span<const optim::OptimizerSpec> optimizers,
                           std::span<const std::optional<zero::FlatPlace>> flat, at::Device device,
                           zero::Ranks& ranks, int threads, const LogSink& log);

}  // namespace tessera
