// The update behind the next forward. Its worker is slowed or stopped, so that whatever does not
// wait for it comes first.

#include <tessera/ema.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/engine/harness/reference.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

using std::chrono::milliseconds;

const std::string kOverlap = "tessera.overlap_update=true";
const std::string kNoOverlap = "tessera.overlap_update=false";
const std::string kWeightsStay = "zero_optimization.offload_param.device=none";

int64_t bytes_uploaded_by(const std::function<void()>& work) {
  const int64_t before = simulated_counters().bytes_to_device;
  work();
  return simulated_counters().bytes_to_device - before;
}

TEST(AnOverlappedUpdate, IsTheDefaultOnlyAtStage3) {
  SKIP_UNLESS(world_size() == 1);
  const auto overlaps = [](int stage, std::vector<std::string> settings) {
    const auto model = seeded<Mlp>(0);
    settings.push_back(kWeightsStay);
    Engine engine = Mode{stage, Offload::cpu, Place::late}.engine(model, settings);
    run_batch(engine, *model);
    std::optional<SlowUpdates> stopped(SlowUpdates::kUntilReleased);
    int64_t uploaded = bytes_uploaded_by([&] { engine.step(); });
    stopped.reset();
    return uploaded < 100;  // At stage 3, the last bias is persistent.
  };
  const std::string super = "zero_optimization.offload_optimizer.super_offload=true";
  EXPECT_TRUE(overlaps(3, {}));
  EXPECT_FALSE(overlaps(3, {kNoOverlap}));
  EXPECT_FALSE(overlaps(3, {"tessera.synchronous=true"}));
  EXPECT_FALSE(overlaps(2, {}));
  EXPECT_TRUE(overlaps(1, {kOverlap}));
  EXPECT_TRUE(overlaps(2, {super}));
  EXPECT_FALSE(overlaps(2, {super, kNoOverlap}));
}

TEST(AnOverlappedUpdate, HoldsUpNeitherTheHostsCollectivesNorPersistentWeights) {
  for_each({.stages = {2, 3}, .offloads = {Offload::cpu}, .places = {Place::late}},
           [](const Mode& mode) {
             const auto model = seeded<Mlp>(0);
             Engine engine = mode.engine(model, {kOverlap});
             Reference reference(seeded<Mlp>(0));
             reference.train(1);
             run_batch(engine, *model);
             const at::Tensor& bias = model->layers[2]->bias;
             {
               const SlowUpdates stopped(SlowUpdates::kUntilReleased);
               engine.step();
               engine.world().barrier();
               EXPECT_EQ(engine.world().all_reduce(1.0), world_size());
               if (mode.stage == 3) {
                 EXPECT_NE(bias.data_ptr(), nullptr);
                 EXPECT_TRUE(near(bias.cpu(), reference.model->parameters().back()));
               } else {
                 EXPECT_THAT(refusal<c10::Error>([&] { bias.data_ptr(); }),
                             AllOf(HasSubstr("\"2.bias\""), HasSubstr("wait_for_update")));
                 std::thread([&] {
                   EXPECT_THAT(refusal<c10::Error>([&] { bias.cpu(); }), HasSubstr("\"2.bias\""));
                 }).join();
               }
             }
             engine.wait_for_update();
             EXPECT_NE(bias.data_ptr(), nullptr);
             EXPECT_TRUE(same_weights(engine.state_dict(), *reference.model));
           });
}

/// Does one thing straight after each step, and keeps all that it sees.
class Habits {
 public:
  Habits(const Mode& mode, const std::vector<std::string>& settings)
      : mode_(mode), engine_(mode.engine(model_, settings)), ema_(*engine_, 0.5) {}

  StateDict run() {
    std::vector<std::function<void()>> habits = with_the_engine();
    if (mode_.stage < 3) std::ranges::move(without_the_engine(), std::back_inserter(habits));
    habits.emplace_back([&] { mode_.stage == 3 ? engine_->destroy() : engine_.reset(); });
    for (const auto& habit : habits) {
      see(at::scalar_tensor(train(*engine_, *model_, 1).front(), at::kDouble));
      habit();
    }
    std::ranges::for_each(model_->parameters(), [&](const at::Tensor& each) { see(each); });
    return seen_;
  }

 private:
  std::vector<std::function<void()>> with_the_engine() {
    const auto evaluate = [&] {
      const at::NoGradGuard no_grad;
      see(engine_->forward([&] { return model_->loss(next_batch(*engine_)); }));
    };
    return {[] {},
            evaluate,
            [&] { see(engine_->state_dict()["1.weight"]); },
            [&] { see(engine_->get_optimizer_state("1.weight")["exp_avg"]); },
            [&] { engine_->optimizer()->param_groups()[0].options().set_lr(0.02); },
            [&] { ema_.update(); },
            [=, this] { ema_.with_weights(evaluate); },
            [&] { engine_->reset_optimizer_state({"1"}); },
            [&] { engine_->with_gathered({"1"}, [&] { weight().data().mul_(0.5); }); },
            [&] {
              weight().set_data(at::full({13, 5}, 0.25));
            },
            [&] { engine_->save_checkpoint(folder_.path()); },
            [&] { engine_->load_checkpoint(folder_.path()); },
            [&] {
              EXPECT_ANY_THROW(engine_->forward([&] {
                model_->layers[0](next_batch(*engine_).normal({4, 7}));
                throw std::runtime_error("a bad batch");
              }));
            }};
  }

  std::vector<std::function<void()>> without_the_engine() {
    return {[&] { see(weight()); }, [&] { see(view_); }, [&] { weight().data().clamp_(-0.1, 0.1); },
            [&] { see(model_->loss(next_batch(*engine_))); },
            [&] {
              const c10::InferenceMode inference;
              see(model_->loss(next_batch(*engine_)));
            }};
  }

  const at::Tensor& weight() const { return model_->layers[1]->weight; }
  void see(const at::Tensor& value) {
    seen_.insert(std::to_string(seen_.size()), value.detach().cpu().clone());
  }

  Mode mode_;
  std::shared_ptr<Mlp> model_ = seeded<Mlp>(0);
  std::optional<Engine> engine_;
  Ema ema_;
  at::Tensor view_ = mode_.stage < 3 ? model_->layers[2]->weight.detach()[1] : at::Tensor();
  const TemporaryFolder folder_ = TemporaryFolder::shared();
  StateDict seen_;
};

TEST(AnOverlappedUpdate, LeavesEveryHabitItsResultToTheBit) {
  const auto compare = [](const Mode& mode, const std::string& setting) {
    const StateDict expected = Habits(mode, {kNoOverlap, setting}).run();
    // The ranks' workers fall behind by different amounts.
    const SlowUpdates slow(milliseconds(rank() == world_size() - 1 ? 2 : 0));
    EXPECT_TRUE(identical(Habits(mode, {kOverlap, setting}).run(), expected));
  };
  const std::string clipping = "gradient_clipping=0.01";
  for (const auto& [mode, setting] : std::vector<std::pair<Mode, std::string>>{
           {{1, Offload::cpu, Place::early, 2, at::kBFloat16}, clipping},
           {{2, Offload::cpu, Place::late, 1, at::kBFloat16}, clipping},
           {{2, Offload::nvme, Place::late}, "zero_optimization.offload_optimizer.ratio=0.5"},
           {{2, Offload::cpu, Place::late},
            "tessera.optimizers.biases={match: '*.bias', optimizer: {type: 'Lamb'}}"},
           {{2, Offload::nvme, Place::cpu}, clipping},
           {{3, Offload::cpu, Place::late, 1, at::kHalf}, kWeightsStay},
           {{3, Offload::cpu, Place::early, 1, at::kBFloat16}, clipping},
           {{3, Offload::nvme, Place::cpu}, clipping}}) {
    for_each({{mode.stage}, {mode.offload}, {mode.place}, {mode.accumulation}, {mode.dtype}},
             [&, its = setting](const Mode& each) { compare(each, its); });
  }
}

TEST(AnOverlappedUpdate, LetsRank0EvaluateAloneWhileAnotherIsSlow) {
  SKIP_UNLESS(world_size() > 1);
  for_each({.stages = {2}, .offloads = {Offload::cpu}, .places = {Place::late, Place::early}},
           [](const Mode& mode) {
             const auto model = seeded<Mlp>(0);
             Engine engine = mode.engine(model, {kOverlap});
             Reference reference(seeded<Mlp>(0));
             const SlowUpdates slow(milliseconds(rank() == 1 ? 5 : 0));
             for (int step = 0; step < 2; ++step) {
               train(engine, *model, 1);
               reference.train(1);
               at::Tensor loss = at::zeros({}, engine.device());
               if (rank() == 0) {
                 const at::NoGradGuard no_grad;
                 loss = engine.forward([&] { return model->loss({.device = engine.device()}); });
               }
               engine.world().all_reduce(loss);
               EXPECT_TRUE(near(loss.cpu(), reference.model->loss({})));
             }
           });
}

TEST(AnOverlappedUpdate, GoesInTheOrderOfForwardOnItsOwnLane) {
  SKIP_UNLESS(world_size() == 1);
  const TemporaryFolder folder;
  const auto model = seeded<Mlp>(0, std::vector<int64_t>(5, 12));
  model->route = [](Mlp& net, at::Tensor x, const Batch& /*batch*/) {
    for (const int layer : {2, 0, 3, 1, 2}) x = net.layers[layer](x).tanh();
    return x;
  };
  {
    Engine engine = Mode{2, Offload::cpu, Place::late}.engine(
        model, {kOverlap, "tessera.trace=" + (folder.path() / "trace.json").string()});
    train(engine, *model, 1);
  }
  std::ifstream trace(folder.path() / "trace.json");
  std::vector<std::string> names;
  for (const auto& event : nlohmann::json::parse(trace)) {
    if (event.value("tid", 0) != 4) continue;
    names.push_back(event.at("ph") == "M" ? event.at("args").at("name") : event.at("name"));
  }
  EXPECT_THAT(names, ElementsAre("update", "update 2", "update 0", "update 3", "update 1"));
}

}  // namespace
}  // namespace tessera::testing
