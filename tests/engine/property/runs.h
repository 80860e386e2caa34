// Carries out drawn runs on forked ranks, and compares them with plain LibTorch.
#pragma once

#include "tests/engine/property/training.h"

namespace tessera::testing {

/// Rank 0's norm in each step of both legs, as in `PlainRun`.
using Norms = std::array<double, 16>;

/// Trains from `micro_step` of the present step up to the given point.
void train_until(const Draw& draw, Engine& engine, DrawnNet& model, int micro_step,
                 std::pair<int64_t, int> end, Norms& norms);

/// Runs `body` on each rank of `leg`. Every rank builds the model from a seed of its own.
bool run_leg(const Draw& draw, const Leg& leg, int first_seed,
             const std::function<void(Engine&, DrawnNet&)>& body);

/// Whether both legs, with a checkpoint between them, end as plain LibTorch does.
bool holds(const Draw& draw);

void expect_all_to_hold(const std::vector<uint64_t>& seeds, bool on_gpus = false);

uint64_t from_environment(const char* name, uint64_t otherwise);

/// TESSERA_DRAWS seeds, from TESSERA_FIRST_DRAW on.
std::vector<uint64_t> chosen_seeds(uint64_t default_count);

}  // namespace tessera::testing
