// One rank of tessera, or of the floor, on a job of the peers benchmark. To profile it by hand:
//   build/bin/tessera launch --ranks 2 -- build/bin/peer_tessera --stage 2 --steps 20

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>
#include <tessera/tessera.h>
#include <torch/torch.h>

#include <algorithm>
#include <boost/program_options.hpp>
#include <cmath>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "integrations/models/gpt.h"
#include "tests/benchmarks/peers/serve.h"

namespace tessera::peers {
namespace {

namespace po = boost::program_options;

// The same as in rivals.py.
constexpr double kEps = 1e-6;
constexpr double kWeightDecay = 0.01;
constexpr double kMaxNorm = 1;

struct Arguments {
  std::string model;
  int64_t seq_len = 0;
  int64_t micro_batch = 0;
  int stage = 0;
  int steps = 0;
  double lr = 0;
  std::vector<std::string> assignments;
  bool bf16 = false;
  bool cuda = false;
  bool offload = false;
  bool recompute = false;
  bool tcp = false;
  bool floor = false;
  bool first_update = false;
  bool served = false;
};

/// Nothing if it printed the help instead.
std::optional<Arguments> parse(int argc, char** argv) {
  Arguments to;
  po::options_description options("Options, which default to the reference job");
  auto add = options.add_options();
  add("model", po::value(&to.model)->default_value("gpt:layers=6,width=512,heads=8,vocab=8192"));
  add("seq-len", po::value(&to.seq_len)->default_value(128));
  add("micro-batch", po::value(&to.micro_batch)->default_value(1));
  add("stage", po::value(&to.stage)->default_value(2));
  add("steps", po::value(&to.steps)->default_value(20));
  add("lr", po::value(&to.lr)->default_value(1e-4));
  add("set", po::value(&to.assignments), "key.path=value, for the config");
  add("bf16", po::bool_switch(&to.bf16), "train in bf16");
  add("cuda", po::bool_switch(&to.cuda), "compute on the local rank's GPU");
  add("offload", po::bool_switch(&to.offload), "offload the optimizer, and at stage 3 the weights");
  add("recompute", po::bool_switch(&to.recompute), "keep only the blocks' inputs");
  add("tcp", po::bool_switch(&to.tcp), "use no shared memory");
  add("floor", po::bool_switch(&to.floor), "forward, backward and a barrier, without an engine");
  add("first-update", po::bool_switch(&to.first_update),
      "a floor of one rank makes the first update, and tells the first two gradient norms");
  add("serve", po::bool_switch(&to.served), "take orders from the benchmark's driver");
  add("help", "print this");
  po::variables_map values;
  po::store(po::command_line_parser(argc, argv).options(options).positional({}).run(), values);
  po::notify(values);
  if (values.count("help") != 0) {
    std::cout << options;
    return {};
  }
  if (to.steps < 1 || to.micro_batch < 1) {
    throw po::error("--steps and --micro-batch must be at least 1");
  }
  return to;
}

Config make_config(const Arguments& arguments) {
  Config config = Config::from_string(R"({"optimizer": {"type": "AdamW"}})");
  config.set("optimizer.params.lr", arguments.lr)
      .set("optimizer.params.eps", kEps)
      .set("optimizer.params.weight_decay", kWeightDecay)
      .set("gradient_clipping", kMaxNorm)
      .set("train_micro_batch_size_per_gpu", arguments.micro_batch)
      .set("bf16.enabled", arguments.bf16)
      .set("zero_optimization.stage", arguments.stage);
  const auto offload = [&](const std::string& section) {
    config.set(section + ".device", "cpu").set(section + ".pin_memory", arguments.cuda);
  };
  if (arguments.offload) offload("zero_optimization.offload_optimizer");
  if (arguments.offload && arguments.stage == 3) offload("zero_optimization.offload_param");
  config.set("tessera.overlap_update", arguments.cuda);
  for (const std::string& assignment : arguments.assignments) config.assign(assignment);
  return config;
}

/// Draws the matrices where they are used, as gpt.py does. On the CPU, 7B would take a minute.
std::shared_ptr<models::Gpt> make_model(const models::GptSpec& spec, const Arguments& arguments,
                                        at::Device device) {
  const at::ScalarType dtype = arguments.bf16 ? at::kBFloat16 : at::kFloat;
  const auto recompute = arguments.recompute ? std::optional(CheckpointOptions{}) : std::nullopt;
  auto model = build_deferred([&] { return std::make_shared<models::Gpt>(spec, recompute); });
  torch::manual_seed(0);
  for (const at::Tensor& parameter : model->parameters()) {
    if (parameter.dim() < 2) continue;
    parameter.set_data(at::empty(parameter.sizes(), device).normal_(0, 0.02).to(dtype));
  }
  model->to(device, dtype);
  return model;
}

double gradient_norm(const std::vector<at::Tensor>& parameters) {
  double sum = 0;
  for (const at::Tensor& each : parameters) {
    sum += each.grad().to(at::kFloat).square().sum().item<double>();
  }
  return std::sqrt(sum);
}

/// AdamW's first update needs no state, so plain LibTorch can make it for a model of any size.
void make_first_update(const std::vector<at::Tensor>& parameters, double norm, double lr) {
  for (const at::Tensor& each : parameters) {
    const at::Tensor gradient = each.grad().to(at::kFloat) * std::min(1.0, kMaxNorm / norm);
    const at::Tensor decayed = each.data().to(at::kFloat) * (1 - lr * kWeightDecay);
    each.data().copy_(decayed - lr * gradient / (gradient.abs() + kEps));
  }
}

class Contestant {
 public:
  explicit Contestant(const Arguments& arguments)
      : world_(World::from_environment({.shared_memory = !arguments.tcp})),
        spec_(models::GptSpec::parse(arguments.model, arguments.seq_len)),
        device_(arguments.cuda ? at::Device(at::kCUDA, world_.local_rank()) : at::kCPU),
        overlaps_(arguments.cuda && arguments.offload),
        first_rate_(arguments.first_update ? std::optional(arguments.lr) : std::nullopt),
        batches_(at::detail::createCPUGenerator(1 + world_.rank())) {
    if (device_.is_cuda()) at::accelerator::setDeviceIndex(device_.index());
    model_ = make_model(spec_, arguments, device_);
    if (arguments.floor) {
      parameters_ = model_->parameters();
    } else {
      engine_ = Engine::initialize(
          model_, make_config(arguments),
          {.world = world_, .device = device_, .threads = at::get_num_threads()});
    }
    if (device_.is_cuda()) at::accelerator::resetPeakStats(device_.index());
  }

  int rank() const { return world_.rank(); }

  Step take_step(int64_t micro_batch) {
    // Few of the tokens occur, so there is something to learn and a wrong update shows in the loss.
    const at::Tensor text = at::randint(std::min<int64_t>(spec_.vocab, 64),
                                        {micro_batch, spec_.positions + 1}, batches_, at::kLong);
    const at::Tensor tokens = text.slice(1, 0, -1).contiguous().to(device_);
    const at::Tensor targets = text.slice(1, 1).contiguous().to(device_);
    const auto compute_loss = [&] { return model_->loss(tokens, targets); };
    at::Tensor loss;
    std::optional<double> norm;
    const auto forward = [&] {
      loss = engine_ ? engine_->forward(compute_loss) : compute_loss();
      synchronize();
    };
    const auto backward = [&] {
      engine_ ? engine_->backward(loss) : loss.backward();
      synchronize();
    };
    const auto update = [&] {
      if (engine_) {
        engine_->step();
      } else if (first_rate_ && steps_ < 2) {
        norm = gradient_norm(parameters_);
        if (steps_ == 0) make_first_update(parameters_, *norm, *first_rate_);
      }
      for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
      synchronize();
      world_.barrier();
    };
    Step step = time_phases(forward, backward, update);
    // An overlapped update also runs between two steps, so that time counts.
    const double end = std::exchange(last_end_, step.marks.back());
    if (overlaps_ && steps_ > 0) step.marks.front() = end;
    step.loss = loss.item<double>();
    step.norm = engine_ ? engine_->get_global_grad_norm() : norm;
    ++steps_;
    if (device_.is_cuda()) {
      step.device_peak = at::accelerator::getDeviceStats(device_.index()).allocated_bytes[0].peak;
    }
    return step;
  }

 private:
  void synchronize() const {
    if (device_.is_cuda()) at::accelerator::synchronizeDevice(device_.index());
  }

  World world_;
  models::GptSpec spec_;
  at::Device device_;
  bool overlaps_;
  double last_end_ = 0;
  std::optional<double> first_rate_;  ///< Set if the floor makes the first update.
  int64_t steps_ = 0;
  at::Generator batches_;
  std::shared_ptr<models::Gpt> model_;
  std::optional<Engine> engine_;        ///< The floor has none.
  std::vector<at::Tensor> parameters_;  ///< Only the floor's, which drops its own gradients.
};

void run(const Arguments& arguments) {
  std::optional<Contestant> contestant;
  const auto set_up = [&]() -> TakeStep {
    contestant.emplace(arguments);
    return [&](int64_t micro_batch) { return contestant->take_step(micro_batch); };
  };
  if (arguments.served) return serve(set_up);
  const TakeStep take_step = set_up();
  if (contestant->rank() == 0)
    return print_steps(take_step, arguments.steps, arguments.micro_batch);
  for (int i = 0; i < arguments.steps; ++i) take_step(arguments.micro_batch);
}

}  // namespace
}  // namespace tessera::peers

int main(int argc, char** argv) {
  try {
    if (const auto arguments = tessera::peers::parse(argc, argv)) tessera::peers::run(*arguments);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "peer_tessera: " << error.what() << '\n';
    return 1;
  }
}
