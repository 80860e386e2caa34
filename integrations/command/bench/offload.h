#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "engine/config/settings.h"
#include "integrations/models/gpt_spec.h"
#include "tessera/config.h"

// `tessera bench offload`: what this machine gives offloading, on all ranks at once.
namespace tessera::bench {

/// A GPT of about that size. Throws `UsageError` if it is absurd.
models::GptSpec shape_for(int64_t parameters, int64_t positions);

/// The config to use where the user gives none: stage 2 with an overlapped update, the optimizer on
/// NVMe if `nvme` and otherwise on the host, and bf16 if there is a GPU.
Config default_config(bool nvme);

/// A request, checked and completed.
struct OffloadPlan {
  Config config;
  config::ZeroSettings zero;
  models::GptSpec model;
  std::string nvme_path;  ///< Empty if there is no disk to measure.
};

/// A non-empty `nvme_path` replaces the config's. Throws `ConfigError` or `UsageError` for whatever
/// can be refused without a model.
OffloadPlan plan_offload(Config config, const models::GptSpec& model, const std::string& nvme_path,
                         int ranks);

/// Collective, on the ranks of the environment. Returns the report on rank 0. What the machine
/// cannot show is null there, with the reason under "lacks".
std::optional<nlohmann::ordered_json> measure_offload(const OffloadPlan& plan);

/// The report, for people.
std::string offload_summary(const nlohmann::ordered_json& report);

/// The number of ranks that a launcher has started, or 1.
int ranks_of_environment();

}  // namespace tessera::bench
