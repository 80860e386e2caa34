#pragma once

#include <span>
#include <vector>

#include "engine/config/settings.h"
#include "engine/inventory.h"
#include "zero/shards.h"

// From the config and the model to the typed options of the layers below.
namespace tessera {

at::ScalarType scalar_type(config::Dtype dtype);

/// `trains` says of each parameter whether it is expected to.
std::vector<zero::ParameterSpec> specify(const config::Settings& settings,
                                         const Inventory& inventory,
                                         const std::vector<bool>& trains,
                                         std::span<const std::optional<zero::FlatPlace>> flat,
                                         const LogSink& log);

/// Opens the swap files, if there are any.
zero::Plan make_plan(const config::Settings& settings, at::Device device, const zero::Mesh& mesh,
                     std::span<const zero::ParameterSpec> parameters, const LogSink& log);

/// Without `threads`, `log` and `spans`.
offload::StoreOptions store_options(const config::Settings& settings, const zero::Plan& plan);

}  // namespace tessera
