#pragma once

#include <filesystem>
#include <functional>

#include "engine/model/saved_model.h"

// Weights alone, out of safetensors files and into them. Both are for use inside a collective call.
namespace tessera {

/// See `Engine::load_weights`. Hands its plan to `carry_out`.
LoadReport load_weights(SavedModel& saved, zero::CollectiveOrder& order,
                        const std::filesystem::path& path, const WeightOptions& options,
                        const LogSink& log,
                        const std::function<void(const checkpoints::LoadPlan&)>& carry_out);

/// See `Engine::save_16bit_model`. Without `dtype`, fp64 weights stay so, and the others get
/// `usual`.
void save_weights(const Model& model, zero::ShardedModel& sharded,
                  const std::filesystem::path& path, std::optional<at::ScalarType> dtype,
                  at::ScalarType usual);

}  // namespace tessera
