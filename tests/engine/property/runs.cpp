#include "tests/engine/property/runs.h"

#include <numeric>

#include "tests/engine/harness/forked.h"
#include "tests/engine/harness/parity.h"
#include "tests/support/shared_gpus.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

constexpr int kDeviceBytes = 16 << 20;

/// All ranks get the same loss from the same batch, so none holds stale weights.
void evaluate(Engine& engine, DrawnNet& model) {
  const at::NoGradGuard no_grad;
  const Batch batch{
      .step = 50 + engine.micro_steps(), .device = engine.device(), .dtype = engine.dtype()};
  const auto loss = engine.forward([&] { return model.loss(batch); }).item<double>();
  EXPECT_EQ(engine.world().all_reduce(loss, ReduceOp::max), loss);
}

void run_stray_batch(Engine& engine, DrawnNet& model) {
  const Batch batch{40, engine.rank(), engine.rank(), engine.device(), engine.dtype()};
  engine.backward(engine.forward([&] { return model.loss(batch); }));
}

void write_on_one_rank(const Draw& draw, Engine& engine, DrawnNet& model) {
  const StateDict edited = model.edited_parameters();
  const std::string& name = edited.front().key();
  const at::Tensor& weight = edited.front().value();
  const at::Tensor right = engine.get_parameter(name);
  const bool in_forward = draw.seed % 2 == 0;
  if (!in_forward && engine.rank() == engine.world_size() - 1) weight.set_data(right + 1);
  engine.forward([&] {
    const at::NoGradGuard no_grad;
    if (in_forward && engine.rank() == 0) weight.add_(1);
  });
  if (engine.world_size() > 1) {
    engine.close_accumulation_window();
    run_stray_batch(engine, model);
    EXPECT_THAT(refusal<PeerError>([&] { engine.step(); }), HasSubstr(name));
    engine.zero_grad();
  }
  engine.set_parameter(name, right);
}

void reset_first_block(const Draw& draw, Engine& engine, DrawnNet& model) {
  if (!draw.resets_by_hand) return engine.reset_optimizer_state({"b0"});
  const auto optimizer = engine.optimizer(draw.blocks.front().has_side_optimizer ? "side" : "");
  for (const at::Tensor& each : model.edited_parameters().values()) {
    optimizer->state().erase(each.unsafeGetTensorImpl());
  }
}

/// Freezes those of `parameters` that train, and adds them to `frozen`.
void freeze_for_now(const std::vector<at::Tensor>& parameters, std::vector<at::Tensor>& frozen) {
  for (const at::Tensor& each : parameters) {
    if (each.requires_grad()) frozen.push_back(each.set_requires_grad(false));
  }
}

void begin_step(const Draw& draw, Engine& engine, DrawnNet& model) {
  if (engine.global_steps() == draw.lone_write) write_on_one_rank(draw, engine, model);
  if (engine.global_steps() == draw.reset_step) reset_first_block(draw, engine, model);
  if (engine.global_steps() == draw.edited_step) {
    for (const std::string& name : model.edited_parameters().keys()) {
      engine.set_parameter(name, engine.get_parameter(name) * 0.5);
    }
  }
  if (engine.global_steps() == draw.false_start) {
    run_stray_batch(engine, model);
    engine.zero_grad();
  }
}

void run_micro_batch(const Draw& draw, Engine& engine, DrawnNet& model, const Batch& batch) {
  at::Tensor loss = engine.forward([&] { return model.loss(batch); });
  if (draw.backward_twice) engine.backward(loss = loss / 2, {.retain_graph = true});
  BackwardOptions options;
  if (draw.weighted) options.weight = model.weight_of(batch);
  engine.backward(loss, options);
}

void step_by_closure(const Draw& draw, Engine& engine, DrawnNet& model, Batch batch) {
  engine.step([&, first_slot = batch.slot] {
    for (int i = 0; i < engine.gradient_accumulation_steps(); ++i) {
      batch.slot = first_slot + i;
      run_micro_batch(draw, engine, model, batch);
      engine.step();
    }
  });
}

double widest_gap(const DrawnNet& one, const DrawnNet& other) {
  const std::vector<at::Tensor> ours = one.parameters();
  const std::vector<at::Tensor> theirs = other.parameters();
  double gap = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (ours[i].numel() > 0) gap = std::max(gap, (ours[i] - theirs[i]).abs().max().item<double>());
  }
  return gap;
}

/// The most that compact state may add. A moment's last place moves a weight by that share of its
/// steps, and 16-bit masters up to 4 move by one of their own last places at a time.
double rounding_noise(const Draw& draw) {
  const double moments = draw.moment_bits == 32 ? 0 : draw.moment_bits == 16 ? 2e-4 : 3e-3;
  const double last_place = draw.dtype == at::kHalf ? 0x1p-9 : 0x1p-6;
  return moments + (draw.master_bits == 32   ? 0
                    : draw.master_bits == 24 ? 4 * last_place / 255
                                             : 3 * last_place);
}

void expect_plain_result(const Draw& draw, const StateDict& weights, const Norms& norms) {
  const PlainRun plain = train_plainly(draw, SumOrder::forward);
  double tolerance = tolerance_of(draw.dtype) + rounding_noise(draw);
  if (!same_weights(weights, *plain.model, tolerance)) {
    // Some draws amplify rounding. Plain LibTorch then differs from itself, too.
    const PlainRun reversed = train_plainly(draw, SumOrder::backward);
    tolerance = std::max(tolerance, 10 * widest_gap(*plain.model, *reversed.model));
    std::printf("draw %lu is compared within %.1e\n", draw.seed, tolerance);
  }
  EXPECT_TRUE(same_weights(weights, *plain.model, tolerance));
  for (size_t step = 0; step < plain.norms.size(); ++step) {
    const double expected = plain.norms[step];
    const double margin = std::isnan(expected) ? 0 : 10 * tolerance * expected;
    EXPECT_THAT(norms.at(step), ::testing::NanSensitiveDoubleNear(expected, margin))
        << "in the norm of step " << step;
  }
}

/// In a fork, before it first uses CUDA.
void prepare_gpu(const World& world) {
  let_ranks_share_gpus(world.rank(), world.size());
  at::globalContext().setAllowTF32CuDNN(false);
}

}  // namespace

void train_until(const Draw& draw, Engine& engine, DrawnNet& model, int micro_step,
                 std::pair<int64_t, int> end, Norms& norms) {
  const auto accumulation = static_cast<int>(engine.gradient_accumulation_steps());
  for (; std::pair(engine.global_steps(), micro_step) < end;
       micro_step = (micro_step + 1) % accumulation) {
    const Batch batch{engine.global_steps(), engine.rank() * accumulation + micro_step,
                      engine.rank(), engine.device(), engine.dtype()};
    if (micro_step == 0) begin_step(draw, engine, model);
    std::vector<at::Tensor> frozen;
    if (batch.step == draw.paused_step) freeze_for_now(model.edited_parameters().values(), frozen);
    StepResult result{};
    if (batch.step == draw.closure_step && micro_step == 0 && batch.step < end.first) {
      step_by_closure(draw, engine, model, batch);
      micro_step = accumulation - 1;
      result = engine.was_step_applied() ? StepResult::applied : StepResult::skipped;
    } else {
      run_micro_batch(draw, engine, model, batch);
      if (batch.step == draw.frozen_late) freeze_for_now(model.parameters(), frozen);
      result = engine.step();
    }
    for (const at::Tensor& each : frozen) each.set_requires_grad(true);
    ASSERT_EQ(result == StepResult::accumulating, micro_step + 1 < accumulation);
    if (result != StepResult::accumulating && engine.rank() == 0) {
      norms.at(batch.step) =
          result == StepResult::applied ? engine.get_global_grad_norm() : std::nan("");
    }
    if (draw.evaluates) evaluate(engine, model);
  }
}

bool run_leg(const Draw& draw, const Leg& leg, int first_seed,
             const std::function<void(Engine&, DrawnNet&)>& body) {
  const auto run_rank = [&](const World& world) {
    if (leg.mode.place == Place::gpu) {
      prepare_gpu(world);
    } else if (leg.mode.place != Place::cpu) {
      simulated_device();
      set_stream_order(leg.mode.place == Place::late ? StreamOrder::late : StreamOrder::early);
    }
    const bool slow = leg.slow_update && world.rank() == leg.ranks - 1;
    const SlowUpdates delay(std::chrono::milliseconds(slow ? 1 : 0));
    // All but the drawn room is to be spared, so that no draw runs out of memory.
    const SimulatedRoom device(kDeviceBytes);
    Leg placed = leg;
    if (leg.room && leg.mode.place != Place::gpu) {
      placed.settings.push_back(
          c10::str("tessera.spare_device_memory=", 1 - *leg.room / double{kDeviceBytes}));
    }
    const auto model = std::make_shared<DrawnNet>(draw, first_seed + world.rank());
    Engine engine = drawn_engine(draw, placed, model, world);
    body(engine, *model);
  };
  const Forks ranks(leg.ranks, run_rank, {.shared_memory = leg.shared_memory}, leg.machines);
  const std::vector<int> statuses = ranks.wait();
  if (std::ranges::count(statuses, 0) == leg.ranks) return true;
  std::printf("the ranks ended with %s\n", ::testing::PrintToString(statuses).c_str());
  return false;
}

bool holds(const Draw& draw) {
  const TemporaryFolder folder;
  const auto norms = shared_with_forks<Norms>();
  const auto start = [&](Engine& engine, DrawnNet& model) {
    train_until(draw, engine, model, 0, {draw.saves_at_step, draw.saves_at_micro_step}, *norms);
    engine.save_checkpoint(folder.path(), {.asynchronous = draw.saves_asynchronously});
    // What follows a save must stay out of it.
    Norms ignored{};
    train_until(draw, engine, model, draw.saves_at_micro_step,
                {draw.saves_at_step + (draw.saves_asynchronously ? 1 : 0), 0}, ignored);
    engine.wait_for_checkpoint();
  };
  const auto resume = [&](Engine& engine, DrawnNet& model) {
    engine.load_checkpoint(folder.path());
    ASSERT_EQ(engine.global_steps(), draw.saves_at_step);
    train_until(draw, engine, model, draw.saves_at_micro_step, {draw.steps, 0}, *norms);
    evaluate(engine, model);
    const StateDict weights = engine.state_dict({.rank0_only = true});
    if (engine.rank() == 0) expect_plain_result(draw, weights, *norms);
  };
  return run_leg(draw, draw.before, 0, start) && run_leg(draw, draw.after, 10, resume);
}

uint64_t from_environment(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

void expect_all_to_hold(const std::vector<uint64_t>& seeds, bool on_gpus) {
  for (const uint64_t seed : seeds) {
    Draw draw(seed);
    if (on_gpus) draw.before.mode.place = Place::gpu;
    if (on_gpus && draw.after.mode.place != Place::cpu) draw.after.mode.place = Place::gpu;
    EXPECT_TRUE(holds(draw)) << draw.describe()
                             << "\nrepeat it with TESSERA_DRAWS=1 TESSERA_FIRST_DRAW=" << seed;
  }
}

std::vector<uint64_t> chosen_seeds(uint64_t default_count) {
  std::vector<uint64_t> seeds(from_environment("TESSERA_DRAWS", default_count));
  std::iota(seeds.begin(), seeds.end(), from_environment("TESSERA_FIRST_DRAW", 0));
  return seeds;
}

}  // namespace tessera::testing
