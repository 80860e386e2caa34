#include <fstream>

#include "tests/engine/every_mode.h"
#include "tests/engine/harness/optimizers.h"
#include "tests/support/process.h"
#include "tests/support/simulated_device.h"

namespace tessera::testing {
namespace {

/// A network whose hidden units have gates, held to a budget by a Lagrange multiplier.
struct Pruned {
  at::Tensor loss(const Batch& batch) const {
    const bool prunes = batch.step >= 3;
    const at::Tensor gate = pruning->weights[0].sigmoid();
    model->route = [&](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      const at::Tensor hidden = net.layers[0](x).tanh();
      return net.layers[1](prunes ? hidden * gate : hidden);
    };
    const at::Tensor fit = model->loss(batch);
    return prunes ? fit + pruning->weights[1].sum() * (gate.mean() - 0.5) : fit;
  }

  std::shared_ptr<Mlp> model = seeded<Mlp>(0, std::vector<int64_t>{7, 40, 3});
  std::shared_ptr<Probe> pruning = std::make_shared<Probe>(std::vector<int64_t>{40, 1});
};

void train_pruned_plainly(const Pruned& run, int steps) {
  torch::optim::AdamW main(run.model->parameters(), gentle_adamw());
  torch::optim::SGD gates(std::vector{run.pruning->weights[0]}, 2.0);
  torch::optim::SGD multiplier(std::vector{run.pruning->weights[1]}, 0.1);
  for (int step = 0; step < steps; ++step) {
    run.model->zero_grad();
    run.pruning->zero_grad();
    for (int slot = 0; slot < world_size(); ++slot) {
      (run.loss({.step = step, .slot = slot}) / world_size()).backward();
    }
    torch::nn::utils::clip_grad_norm_(run.model->parameters(), 0.3);
    main.step();
    if (step < 3) continue;
    torch::nn::utils::clip_grad_norm_(run.pruning->weights[0], 0.01);
    gates.param_groups()[0].options().set_lr(2 * std::pow(0.5, step - 3));
    gates.step();
    run.pruning->weights[1].grad().neg_();
    multiplier.step();
  }
}

TEST(SeveralOptimizers, HaveTheirOwnParametersScheduleAndClipping) {
  const Pruned plain;
  train_pruned_plainly(plain, 7);
  for_each_stage_and_offload([&](const Mode& mode) {
    const Pruned run;
    Engine engine = mode.engine(
        run.model,
        {"gradient_clipping=0.3",
         "tessera.optimizers.gates={match: ['pruning.p0'], gradient_clipping: 0.01, optimizer: "
         "{type: "
         "'SGD', params: {lr: 2}}, scheduler: {type: 'ExponentialLR', params: {gamma: 0.5}}}"},
        {.modules = {{"pruning", run.pruning}},
         .optimizers = {{.name = "multiplier",
                         .optimizer = std::make_shared<torch::optim::SGD>(
                             std::vector{run.pruning->weights[1]}, 0.1),
                         .gradient_clipping = 0,
                         .maximize = true}}});
    for (int step = 0; step < 7; ++step) {
      EXPECT_EQ(engine.get_lr("gates")[0] == 2, step <= 3);
      engine.backward(engine.forward([&] { return run.loss(next_batch(engine)); }));
      engine.step();
    }
    const StateDict state = engine.state_dict();
    EXPECT_TRUE(same_weights(state, *plain.model));
    EXPECT_TRUE(same_weights(state, *plain.pruning, 1e-5, "pruning."));
    EXPECT_GT(engine.get_global_grad_norm("gates"), 0.01);
    EXPECT_THAT(refusal([&] { engine.optimizer("gate"); }), HasSubstr("\"multiplier\", \"gates\""));
  });
}

// F18
TEST(SeveralEngines, TrainAGanWithoutStrayGradients) {
  struct Gan {
    at::Tensor fake(const Batch& batch) const { return generator->forward(batch.normal({4, 3})); }
    at::Tensor critic_loss(const Batch& batch, const at::Tensor& fakes) const {
      return critic->forward(fakes.detach()).mean() -
             critic->forward(batch.normal({4, 6}, 1)).mean();
    }
    std::shared_ptr<Mlp> generator = seeded<Mlp>(0, std::vector<int64_t>{3, 17, 6});
    std::shared_ptr<Mlp> critic = seeded<Mlp>(1, std::vector<int64_t>{6, 19, 1});
  };
  const Gan plain;
  torch::optim::AdamW plain_generator(plain.generator->parameters(), gentle_adamw());
  torch::optim::AdamW plain_critic(plain.critic->parameters(), gentle_adamw());
  for (int step = 0; step < 5; ++step) {
    for (torch::optim::AdamW* optimizer : {&plain_critic, &plain_generator}) {
      optimizer->zero_grad();
      for (int slot = 0; slot < world_size(); ++slot) {
        const Batch batch{.step = step, .slot = slot};
        const at::Tensor fakes = plain.fake(batch);
        const at::Tensor loss = optimizer == &plain_critic ? plain.critic_loss(batch, fakes)
                                                           : -plain.critic->forward(fakes).mean();
        (loss / world_size()).backward();
      }
      optimizer->step();
    }
  }
  for_every_mode([&](const Mode& mode) {
    for (const int critic_stage : {1, 3}) {
      const Gan gan;
      Engine generator = mode.engine(gan.generator);
      Engine critic = Mode{critic_stage, mode.offload, mode.place}.engine(gan.critic);
      for (int step = 0; step < 5; ++step) {
        const Batch batch = next_batch(generator);
        const at::Tensor fakes = generator.forward([&] { return gan.fake(batch); });
        critic.backward(critic.forward([&] { return gan.critic_loss(batch, fakes); }));
        critic.step();
        generator.backward(critic.forward([&] { return -gan.critic->forward(fakes).mean(); }));
        generator.step();
      }
      EXPECT_TRUE(same_weights(generator.state_dict(), *plain.generator));
      EXPECT_TRUE(same_weights(critic.state_dict(), *plain.critic));
    }
  });
}

TEST(SeveralEngines, LetATeacherRunInsideAStudentsForward) {
  for_each({}, [](const Mode& mode) {
    const auto teacher_model = seeded<Mlp>(1);
    Engine teacher = Mode{.stage = 3}.engine(teacher_model, {"optimizer=null"});
    const auto model = seeded<Mlp>(0);
    model->route = [&](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      return net.forward(x) - teacher.forward([&] { return teacher_model->forward(x); });
    };
    Engine student = mode.engine(model);
    const auto plain = seeded<Mlp>(0);
    plain->route = [whole = seeded<Mlp>(1)](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      return net.forward(x) - whole->forward(x);
    };
    Reference reference(plain);
    expect_parity(student, *model, reference, 4);
    EXPECT_FALSE(teacher_model->layers[0]->weight.grad().defined());
  });
}

/// A figure of /proc/self/status, in KiB.
int64_t status_of(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == key && status >> word) return std::stoll(word);
  }
  return 0;
}

// F20
TEST(SeveralEngines, GiveEverythingBackWhenTheyEnd) {
  const auto body = [](const Mode& mode) {
    const auto live_once = [&] {
      const auto model = seeded<Mlp>(0, std::vector<int64_t>{512, 512, 3});
      Engine engine = mode.engine(model, {"tessera.unit_size=1e5"});
      train(engine, *model, 1);
      run_batch(engine, *model);  // It ends with gradients on their way.
    };
    const auto holdings = [] {
      return std::tuple(simulated_counters().live_bytes, status_of("VmLck:"), descriptor_count());
    };
    live_once();
    const auto before = holdings();
    const int64_t threads = thread_count();
    [[maybe_unused]] const int64_t resident = status_of("VmRSS:");
    for (int i = 0; i < 20; ++i) live_once();
    EXPECT_EQ(threads_beyond(threads), 0);
    EXPECT_EQ(holdings(), before);
#ifndef __SANITIZE_ADDRESS__  // It keeps what is freed.
    // Twenty leaked copies of the weights alone would be 20 MiB.
    EXPECT_LT(status_of("VmRSS:") - resident, 10 * 1024);
#endif
  };
  for_each({.stages = {3}, .offloads = {Offload::cpu, Offload::nvme}, .places = {Place::late}},
           body);
  for_each({.stages = {1}, .offloads = {Offload::nvme}}, body);
}

}  // namespace
}  // namespace tessera::testing
