#include "integrations/train/train.h"

#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <iostream>
#include <optional>

#include "integrations/models/gpt.h"
#include "integrations/train/console.h"
#include "integrations/train/metrics.h"
#include "tessera/deferred.h"
#include "tessera/engine.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

constexpr double kSampleTemperature = 0.8;
constexpr int64_t kByteValues = 256;

volatile std::sig_atomic_t terminated = 0;

std::shared_ptr<models::Gpt> build_model(const Plan& plan) {
  std::optional<CheckpointOptions> recompute;
  if (plan.settings.activation_checkpointing) {
    recompute = CheckpointOptions{.inputs_on_host = plan.settings.checkpoint_on_host};
  }
  return build_deferred([&] { return std::make_shared<models::Gpt>(plan.model, recompute); });
}

/// One rank's part in a run. Every method is collective.
class Run {
 public:
  Run(const Plan& plan, const World& world)
      : plan_(plan),
        model_(build_model(plan)),
        engine_(Engine::initialize(model_, plan.config, {.world = world})) {}

  void resume(const Request& request) {
    const std::optional<LoadReport> report =
        engine_.load_checkpoint(plan_.checkpoints, {.tag = plan_.resume_tag});
    if (!report) return;
    const Config own = identity(request);
    const auto saved = [&](const char* key) {
      return report->client_state.get(key, own.get<int64_t>(key));
    };
    for (const char* key : {"seed", "heads"}) {
      if (saved(key) == own.get<int64_t>(key)) continue;
      throw UsageError(
          c10::str("the saved run had ", key, " ", saved(key), "; resume with the same"));
    }
    if (saved("data_bytes") != own.get<int64_t>("data_bytes") && engine_.rank() == 0) {
      std::cerr << "tessera: notice: the saved run learned from a text of another size\n";
    }
    saved_step_ = engine_.global_steps();
    if (engine_.rank() == 0) std::cout << "Resuming after step " << saved_step_ << std::endl;
  }

  /// False if SIGTERM has ended it early.
  bool train(const Request& request) {
    std::optional<MetricsFile> file;
    std::optional<Progress> progress;
    if (engine_.rank() == 0) {
      describe();
      file.emplace(plan_.metrics, engine_.global_steps());
      progress.emplace(request.steps, engine_.train_batch_size() * plan_.model.positions);
    }
    std::signal(SIGTERM, [](int /*number*/) { terminated = 1; });
    auto previous_end = std::chrono::steady_clock::now();
    for (int64_t step = engine_.global_steps() + 1; step <= request.steps && !stopping_; ++step) {
      StepMetrics metrics = run_step(step);
      const auto end = std::chrono::steady_clock::now();
      metrics.step_seconds = std::chrono::duration<double>(end - previous_end).count();
      previous_end = end;
      if (file) file->write(metrics);
      if (progress) progress->update(metrics);
      if (request.save_every > 0 && step % request.save_every == 0) save(request);
    }
    if (stopping_ || request.save_every > 0) save(request);
    engine_.wait_for_checkpoint();
    std::signal(SIGTERM, SIG_DFL);
    progress.reset();
    if (stopping_ && engine_.rank() == 0) {
      std::cout << "Stopped and saved after step " << saved_step_ << "; go on with --resume"
                << std::endl;
    }
    return !stopping_;
  }

  /// Continues a piece of the text by `count` bytes.
  std::string generate(int64_t count) {
    const torch::NoGradGuard no_grad;
    at::Tensor context = sequences(/*step=*/0, /*first=*/0, /*count=*/1);
    std::string text;
    for (int64_t i = 0; i < count; ++i) {
      context = context.slice(1, -plan_.model.positions);
      const at::Tensor logits = engine_.forward(
          [&](const at::Tensor& tokens) { return model_->forward(tokens); }, context);
      const at::Tensor scores = logits[0][-1].slice(0, 0, kByteValues).to(at::kCPU, at::kFloat);
      // The Gumbel-max trick, which unlike multinomial survives a model that has diverged.
      const at::Tensor noise = -torch::empty_like(scores).exponential_().log();
      const at::Tensor next = (scores / kSampleTemperature + noise).argmax();
      text.push_back(static_cast<char>(next.item<int64_t>()));
      context = torch::cat({context, next.view({1, 1})}, 1);
    }
    return text;
  }

  std::vector<RankMemory> memory_of_ranks() const {
    RankMemory own = {engine_.memory(), peak_rss_bytes()};
    const at::Tensor all =
        engine_.world().all_gather(torch::from_blob(&own, {sizeof own}, at::kByte));
    const auto* first = static_cast<const RankMemory*>(all.const_data_ptr());
    return {first, first + engine_.world_size()};
  }

 private:
  /// What a checkpoint's shapes do not tell.
  Config identity(const Request& request) const {
    return Config()
        .set("seed", request.seed)
        .set("heads", plan_.model.heads)
        .set("data_bytes", plan_.data.size());
  }

  void save(const Request& request) {
    if (std::exchange(saved_step_, engine_.global_steps()) == engine_.global_steps()) return;
    engine_.save_checkpoint(
        plan_.checkpoints,
        {.client_state = identity(request), .keep_last = request.keep_last, .asynchronous = true});
  }

  void describe() const {
    std::cout << "Training " << plan_.model.parameter_count() << " parameters on "
              << plan_.data.size() << " bytes of text: " << engine_.world_size() << " x "
              << engine_.device().type() << ", ZeRO stage " << engine_.zero_optimization_stage()
              << ", " << engine_.train_batch_size() << " sequences of " << plan_.model.positions
              << " per step" << std::endl;
  }

  at::Tensor sequences(int64_t step, int64_t first, int64_t count) const {
    at::Tensor rows = torch::empty({count, plan_.model.positions + 1}, at::kLong);
    int64_t* out = rows.data_ptr<int64_t>();
    for (int64_t index = first; index < first + count; ++index) {
      const auto sequence = plan_.data.sequence(step, index);
      out = std::copy(sequence.begin(), sequence.end(), out);
    }
    return rows;
  }

  StepMetrics run_step(int64_t step) {
    const int64_t micro = engine_.train_micro_batch_size_per_gpu();
    const int64_t accumulation = engine_.gradient_accumulation_steps();
    const std::vector<double> rates = engine_.get_lr();
    std::vector<at::Tensor> losses;
    for (int64_t i = 0; i < accumulation; ++i) {
      const at::Tensor loss = engine_.forward(
          [&](const at::Tensor& rows) {
            return model_->loss(rows.slice(1, 0, -1), rows.slice(1, 1));
          },
          sequences(step, (engine_.rank() * accumulation + i) * micro, micro));
      engine_.backward(loss);
      if (plan_.settings.batch.managed_accumulation || i + 1 == accumulation) engine_.step();
      losses.push_back(loss.detach());
    }
    const auto loss = torch::stack(losses).to(at::kCPU, at::kDouble).mean().item<double>();
    const at::Tensor all = engine_.world().all_gather(torch::tensor(
        {loss, static_cast<double>(peak_rss_bytes()), static_cast<double>(terminated)},
        at::kDouble));
    stopping_ = all.select(1, 2).any().item<bool>();
    return {.step = step,
            .loss = all.select(1, 0).mean().item<double>(),
            .lr = rates.empty() ? 0 : rates.front(),
            .grad_norm = engine_.get_global_grad_norm(),
            .peak_rss_bytes = all.select(1, 1).max().item<int64_t>()};
  }

  const Plan& plan_;
  std::shared_ptr<models::Gpt> model_;
  Engine engine_;
  int64_t saved_step_ = 0;
  bool stopping_ = false;  ///< Some rank has had SIGTERM.
};

void run_in(const World& world, const Request& request) {
  const Plan plan = make_plan(request, {.rank = world.rank(), .world_size = world.size()});
  if (world.rank() == 0) {
    for (const std::string& notice : plan.notices)
      std::cerr << "tessera: notice: " << notice << '\n';
  }
  torch::manual_seed(request.seed);
  Run run(plan, world);
  if (request.resume) run.resume(request);
  if (!run.train(request)) return;
  const std::string sample = run.generate(request.sample_bytes);
  const std::vector<RankMemory> memory = run.memory_of_ranks();
  if (world.rank() != 0) return;
  if (!sample.empty()) std::cout << "\nSample:\n" << printable(sample) << '\n';
  std::cout << '\n' << memory_table(memory) << "\nMetrics: " << plan.metrics.string() << std::endl;
}

}  // namespace

void run(const Request& request, Ranks ranks) {
  try {
    run_in(ranks == Ranks::single_process ? World::single_process() : World::from_environment(),
           request);
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  }
}

}  // namespace tessera::training
