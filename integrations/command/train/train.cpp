#include "integrations/command/train/train.h"

#include <c10/util/ScopeExit.h>
#include <torch/torch.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <iostream>
#include <optional>

#include "engine/monitor/trial.h"
#include "engine/world/devices.h"
#include "integrations/command/train/console.h"
#include "integrations/command/train/exported_language_model.h"
#include "integrations/command/train/same_run.h"
#include "integrations/data/token_batch.h"
#include "integrations/models/gpt.h"
#include "integrations/trainer/determinism.h"
#include "integrations/trainer/run_folder.h"
#include "offload/host/limits.h"
#include "tessera/deferred.h"
#include "tessera/error.h"
#include "tessera/language_model.h"
#include "tessera/trainer.h"

namespace tessera::training {
namespace {

constexpr double kSampleTemperature = 0.8;

std::atomic<Trainer*> stopped_by_sigterm = nullptr;

struct Model {
  std::shared_ptr<LanguageModel> language;
  ModulePtr weights = language;
};

Model build_model(const Request& request, const Plan& plan) {
  std::optional<CheckpointOptions> recompute;
  if (plan.settings.activation_checkpointing) {
    recompute = CheckpointOptions{.inputs_on_host = plan.settings.checkpoint_on_host};
  }
  if (plan.pt2) {
    ExportedOptions options{.evaluation = request.eval_model};
    if (recompute) options.recompute = plan.pt2->blocks, options.recompute_options = *recompute;
    const std::shared_ptr<ExportedModel> loaded = load_exported(request.model, options);
    return {std::make_shared<ExportedLanguageModel>(loaded, plan.pt2->vocab, request.seq_len),
            loaded};
  }
  if (plan.gpt) {
    return {build_deferred([&] { return std::make_shared<models::Gpt>(*plan.gpt, recompute); })};
  }
  return {from_pretrained(request.model, {.recompute = recompute,
                                          .dropout = !request.no_dropout,
                                          .lora = request.lora,
                                          .base = request.base_model})};
}

/// On rank 0, shows how training goes.
class Reporter : public TrainerCallback {
 public:
  Reporter(const Request& request, const Plan& plan) : request_(request), plan_(plan) {}

  void on_train_begin(Trainer& trainer) override {
    const Engine& engine = trainer.engine();
    if (engine.rank() != 0) return;
    if (plan_.eval_data && plan_.eval_data->tokenizer_vocab() != plan_.data.tokenizer_vocab()) {
      std::cerr
          << "tessera: warning: --data and --eval-data do not come from one tokenizer, so the "
             "evaluation may mean nothing; make both with tools/make_tokens.py\n";
    }
    for (const Corpus* each : {&plan_.data, plan_.eval_data ? &*plan_.eval_data : nullptr}) {
      const std::string notice =
          each != nullptr && !each->is_text() ? each->packing()->long_records() : "";
      if (!notice.empty()) std::cerr << "tessera: notice: " + notice + "\n";
    }
    if (trainer.resumed()) std::cout << "Resuming after step " << engine.global_steps() << '\n';
    int64_t parameters = 0;
    for (const at::Tensor& each : engine.module()->parameters()) {
      if (each.requires_grad()) parameters += each.numel();
    }
    std::cout << "Training " << parameters << " parameters on " << plan_.data.size()
              << (plan_.data.is_text() ? " bytes of text: " : " tokens: ") << engine.world_size()
              << " x " << engine.device().type() << ", ZeRO stage "
              << engine.zero_optimization_stage() << ", " << engine.train_batch_size()
              << " sequences of " << request_.seq_len << " per step" << std::endl;
    if (const data::Packing* packing = plan_.data.packing();
        packing != nullptr && packing->file().records() > 1) {
      std::cout << packing->file().records() << " records make " << packing->sequences()
                << " sequences, with " << std::round(1000 * packing->padding()) / 10 << "% padding"
                << std::endl;
    }
    progress_.emplace(trainer.total_steps());
  }

  void on_step(Trainer& /*trainer*/, const StepReport& report) override {
    if (progress_) progress_->update(report);
  }

  void on_evaluation(Trainer& trainer, const Metrics& metrics) override {
    if (!progress_) return;
    const double loss = metrics.at("loss");
    progress_->say(c10::str("step ", trainer.engine().global_steps(), "  evaluation loss ", loss,
                            "  perplexity ", std::exp(loss)));
  }

  void on_train_end(Trainer& /*trainer*/) override { progress_.reset(); }

 private:
  const Request& request_;
  const Plan& plan_;
  std::optional<Progress> progress_;
};

/// Writes the model or its adapter, once for a step. It is a callback in a run without checkpoints.
class Exporter : public TrainerCallback {
 public:
  explicit Exporter(const Request& request) : request_(request) {}

  void write(Engine& engine) {
    if (written_step_ == engine.global_steps()) return;
    if (writes_adapter(request_)) save_adapter(engine, adapter_folder(request_));
    if (writes_model(request_) && std::dynamic_pointer_cast<ExportedModel>(engine.module())) {
      engine.save_16bit_model(model_folder(request_));
    } else if (writes_model(request_)) {
      save_pretrained(engine, model_folder(request_));
    }
    written_step_ = engine.global_steps();
  }

  /// Another run may have come and gone while the model was being built.
  void on_train_begin(Trainer& trainer) override {
    if (trainer.engine().rank() == 0 && !trainer.resumed()) {
      protect_earlier_export(request_, /*resumes=*/false);
    }
  }

  /// This comes before the last evaluation, which may be long, or fail.
  void on_step(Trainer& trainer, const StepReport& report) override {
    if (report.step != trainer.total_steps()) return;
    try {
      write(trainer.engine());
    } catch (const Error&) {  // On every rank.
      const std::filesystem::path checkpoint = trainer.save();
      trainer.engine().wait_for_checkpoint();
      if (trainer.engine().rank() == 0) {
        std::cerr << "tessera: notice: the export failed, so the result is in " +
                         checkpoint.string() + "; --resume tries again\n";
      }
      throw;
    }
  }

 private:
  const Request& request_;
  int64_t written_step_ = -1;
};

/// A corpus in its order, as a dataset.
struct Sequences {
  std::optional<size_t> size() const { return corpus.sequences(); }
  TokenBatch get_batch(const Task::Indices& samples) const {
    return data::read_batch(samples, length, std::bind_front(&Corpus::read, &corpus));
  }

  const Corpus& corpus;
  int64_t length;
};

/// One rank's part in a run. Every method is collective.
class Run {
 public:
  Run(const Request& request, const World& world)
      : request_(request),
        plan_(make_plan(request, world.size())),
        model_(build_model(request, plan_)),
        trainer_(model_.weights, plan_.arguments, options(world)) {}

  /// False if SIGTERM has ended it early. One that comes after the last step lets the export
  /// finish, since there may be no checkpoint.
  bool train_and_export() {
    trainer_.engine();  // Until it stands, SIGTERM has nothing to save.
    stopped_by_sigterm = &trainer_;
    std::signal(SIGTERM, [](int /*number*/) { stopped_by_sigterm.load()->stop(); });
    const auto restore = c10::make_scope_exit([] { std::signal(SIGTERM, SIG_DFL); });
    if (!trainer_.train()) return false;
    if (best()) trainer_.load_best();
    exporter_->write(engine());
    return true;
  }

  Engine& engine() { return trainer_.engine(); }
  const std::optional<BestCheckpoint>& best() const { return trainer_.best(); }

  /// Continues a piece of the text by `count` bytes.
  std::string generate(int64_t count) {
    std::string text;
    if (count == 0) return text;
    const torch::NoGradGuard no_grad;
    const TokenBatch start =
        data::read_batch({0}, request_.seq_len, [&](size_t /*sample*/, auto... spans) {
          plan_.data.draw(plan_.arguments.seed, /*step=*/0, /*index=*/0, spans...);
        });
    at::Tensor context = start.targets;
    for (int64_t i = 0; i < count; ++i) {
      context = context.slice(1, -request_.seq_len);
      const at::Tensor logits = engine().forward(
          [&](const at::Tensor& tokens) { return model_.language->forward(tokens); }, context);
      const at::Tensor scores = logits[0][-1].slice(0, 0, kByteValues).to(at::kCPU, at::kFloat);
      // The Gumbel-max trick, which unlike multinomial survives a model that has diverged.
      const at::Tensor noise = -torch::empty_like(scores).exponential_().log();
      const at::Tensor next = (scores / kSampleTemperature + noise).argmax();
      text.push_back(static_cast<char>(next.item<int64_t>()));
      context = torch::cat({context, next.view({1, 1})}, 1);
    }
    return text;
  }

  std::vector<RankMemory> memory_of_ranks() {
    RankMemory own = {engine().memory(), offload::peak_resident_bytes()};
    const at::Tensor all =
        engine().world().all_gather(torch::from_blob(&own, {sizeof own}, at::kByte));
    const auto* first = static_cast<const RankMemory*>(all.const_data_ptr());
    return {first, first + engine().world_size()};
  }

 private:
  TrainerOptions options(const World& world) {
    const auto in_order = [this](const Corpus& data) {
      return Task(Sequences{data, request_.seq_len},
                  [this](const TokenBatch& batch) { return score(batch); });
    };
    // These depend on the step, so they cannot be fetched ahead, and are in memory anyway.
    const auto draw = [this](const Task::Indices& samples, at::Device /*device*/) {
      return score(
          data::read_batch(samples, request_.seq_len, [this](size_t sample, auto... spans) {
            const auto index = static_cast<int64_t>(sample) % engine().train_batch_size();
            plan_.data.draw(plan_.arguments.seed, engine().global_steps() + 1, index, spans...);
          }));
    };
    // Every run ends with an export or a checkpoint. A resumed one saves in either case, or a
    // further --resume would replace the export with what an older checkpoint gives.
    const bool only_exports = (writes_model(request_) || writes_adapter(request_)) &&
                              !plan_.resumes && !plan_.arguments.save_every &&
                              !plan_.arguments.best_metric &&
                              plan_.arguments.patience.value_or(0) == 0;
    const auto same_run = std::make_shared<SameRunCheck>(request_, plan_, world.rank());
    TrainerOptions result{.training = plan_.draws ? Task(kEndless, draw) : in_order(plan_.data),
                          .callbacks = {same_run, std::make_shared<Reporter>(request_, plan_)},
                          .engine = {.world = world},
                          .client_state = same_run->client_state(),
                          .save_at_end = !only_exports,
                          .exclude_frozen_parameters = trains_adapter(request_)};
    if (only_exports) result.callbacks.push_back(exporter_);
    if (plan_.eval_data) result.evaluation = in_order(*plan_.eval_data);
    return result;
  }

  Score score(const TokenBatch& batch) const {
    return {.loss = model_.language->loss(batch), .weight = batch.weight()};
  }

  const Request& request_;
  Plan plan_;
  Model model_;
  std::shared_ptr<Exporter> exporter_ = std::make_shared<Exporter>(request_);
  Trainer trainer_;
};

}  // namespace

void rehearse(const Request& request, int ranks) {
  require_gpu_for_each(ranks);
  make_plan(request, ranks);
  // This reads no weights, and refuses targets that the model lacks.
  if (request.lora)
    from_pretrained(request.model, {.lora = request.lora, .base = request.base_model});
  if (in_trial()) return;
  const trainer::RunFolder folder(request.arguments.output, request.arguments.resume);
  folder.create();
  const trainer::RunFolder::Lock is_free(folder);
}

void run(const Request& request, Ranks ranks) {
  const WorldOptions options{.timeout = std::chrono::seconds(request.timeout_seconds)};
  const World world =
      ranks == Ranks::single_process ? World::single_process() : World::from_environment(options);
  // The weights are rank 0's. The other ranks' seeds give each its own dropout.
  torch::manual_seed(static_cast<uint64_t>(request.arguments.seed) +
                     (uint64_t{0x9e3779b9} * world.rank()));
  std::optional<trainer::Determinism> determinism;  // For the sample too.
  if (request.arguments.deterministic) determinism.emplace();
  Run run(request, world);
  if (!run.train_and_export()) {
    if (world.rank() != 0) return;
    std::cout << "Stopped and saved after step " << run.engine().global_steps()
              << "; go on with --resume" << std::endl;
    return;
  }
  const std::string sample = run.generate(request.sample_bytes);
  const std::vector<RankMemory> memory = run.memory_of_ranks();
  if (world.rank() != 0) return;
  if (!sample.empty()) std::cout << "\nSample:\n" << printable(sample) << '\n';
  std::cout << '\n' << memory_table(memory) << '\n';
  if (const auto& best = run.best()) {
    std::cout << "Best: step " << best->step << ", with the evaluation loss " << best->value
              << ", in " << best->path.string() << '\n';
  }
  if (writes_adapter(request)) std::cout << "Adapter: " << adapter_folder(request).string() << '\n';
  if (writes_model(request)) std::cout << "Model: " << model_folder(request).string() << '\n';
  if (const auto saved = request.arguments.output / "checkpoints"; exists(saved / "latest")) {
    std::cout << "Checkpoints: " << saved.string() << '\n';
  }
  std::cout << "Metrics: " << (request.arguments.output / "metrics.jsonl").string() << std::endl;
}

}  // namespace tessera::training
