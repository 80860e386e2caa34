#include "integrations/command/train/plan.h"

#include <array>
#include <filesystem>
#include <set>
#include <utility>

#include "engine/config/resolve.h"
#include "engine/monitor/trial.h"
#include "integrations/command/train/exported_language_model.h"
#include "integrations/models/folder.h"
#include "integrations/trainer/resolve_arguments.h"
#include "integrations/trainer/run_folder.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

/// The Trainer's default is for training from scratch, and would wreck what a model has learned.
constexpr const char* kFineTuningRate = "optimizer.params.lr=5e-5";
constexpr const char* kAdapterRate = "optimizer.params.lr=2e-4";
constexpr const char* kOverlapKey = "tessera.overlap_update";

bool is_built_in(const std::string& model) { return model == "gpt" || model.starts_with("gpt:"); }

std::optional<ExportSummary> pt2_of(const Request& request) {
  if (!std::filesystem::path(request.model).filename().string().ends_with(".pt2")) {
    if (request.eval_model.empty()) return {};
    throw UsageError("--eval-model is the second export of a .pt2 file; give such a --model");
  }
  if (request.lora) {
    throw UsageError(
        "--lora cannot change a .pt2 file; add the adapters in Python before the export, or train "
        "all the weights");
  }
  if (request.no_dropout) {
    throw UsageError(
        "--no-dropout cannot change a .pt2 file; export the model without dropout, as "
        "tools/export_model.py does with --no-dropout");
  }
  if (request.seq_len < 1) throw UsageError("--seq-len must be 1 or more");
  return summarize_export(request.model);
}

void require_batch_fits(const Request& request, const ExportSummary& pt2, int64_t micro_batch) try {
  const std::array sizes = {micro_batch, request.seq_len};
  const std::array strides = {request.seq_len, int64_t{1}};
  pt2.input_rules.check(std::array{exported::InputShape{sizes, strides}});
} catch (const UsageError& error) {
  throw UsageError("the micro-batch and --seq-len do not suit " + request.model + ": " +
                   error.what());
}

CorpusNeeds needs_of(const Request& request, const std::optional<models::GptSpec>& gpt,
                     const std::optional<ExportSummary>& pt2) {
  if (gpt && request.lora)
    throw UsageError("--lora needs a pretrained model; give its folder as --model");
  if ((gpt || pt2) && !request.base_model.empty()) {
    throw UsageError(
        "--base-model is the base of an adapter; give the adapter's folder as --model");
  }
  if (gpt) return {.length = request.seq_len, .vocab = gpt->vocab};
  if (pt2) {
    return {.length = request.seq_len,
            .vocab = pt2->vocab,
            .tokenizer = pt2->vocab > kByteValues ? "and the folder of the model's tokenizer" : "",
            .rows = data::Packing::Rows::one_record};
  }
  const models::ModelFolder folder(request.model, request.base_model);
  if (request.seq_len < 1 || request.seq_len > folder.config.positions()) {
    throw UsageError("--seq-len is " + std::to_string(request.seq_len) +
                     "; this model takes a sequence length from 1 to " +
                     std::to_string(folder.config.positions()));
  }
  if (writes_model(request)) folder.source.protect_from(model_folder(request));
  if (writes_adapter(request)) folder.source.protect_from(adapter_folder(request));
  return {.length = request.seq_len, .vocab = folder.config.vocab(), .tokenizer = request.model};
}

std::string describe_adapters(const Request& request) {
  if (!trains_adapter(request)) return "";
  if (!request.lora) {
    const models::AdapterShape shape = models::AdapterFolder(request.model).shape;
    return c10::str("an adapter of rank=", shape.rank, ",alpha=", shape.alpha, " as --model");
  }
  const std::set<std::string> targets(request.lora->targets.begin(), request.lora->targets.end());
  return c10::str("--lora rank=", request.lora->rank, ",alpha=", request.lora->alpha,
                  targets.empty() ? "" : ",targets=", c10::Join("+", targets));
}

bool holds_model(const std::filesystem::path& folder) {
  std::error_code ignored;
  return exists(folder / "model.safetensors", ignored) || exists(folder / "config.json", ignored) ||
         models::holds_adapter(folder);
}

}  // namespace

bool writes_model(const Request& request) {
  return (request.exports || !(is_built_in(request.model) || trains_adapter(request))) &&
         !in_trial();
}

bool trains_adapter(const Request& request) {
  return request.lora || (!is_built_in(request.model) && models::holds_adapter(request.model));
}

bool writes_adapter(const Request& request) { return trains_adapter(request) && !in_trial(); }

std::filesystem::path adapter_folder(const Request& request) {
  return request.arguments.output / "adapter";
}

std::filesystem::path model_folder(const Request& request) {
  return request.arguments.output / "model";
}

void protect_earlier_export(const Request& request, bool resumes) {
  const bool over_model = writes_model(request) && holds_model(model_folder(request));
  if (!over_model && !(writes_adapter(request) && holds_model(adapter_folder(request)))) return;
  throw UsageError((over_model ? model_folder(request) : adapter_folder(request)).string() +
                   " holds the model of an earlier run, which " +
                   (resumes ? "is not the one to resume" : "left no checkpoint to resume") +
                   "; give another --output, or move it away");
}

Plan make_plan(const Request& request, int ranks) {
  TrainerArguments arguments = request.arguments;
  // The command uses the weights only in ways that wait for them.
  if (!arguments.config.contains(kOverlapKey)) arguments.config.set(kOverlapKey, true);
  arguments.config.fill_auto(kOverlapKey, true);
  std::optional<models::GptSpec> gpt;
  if (is_built_in(request.model)) gpt = models::GptSpec::parse(request.model, request.seq_len);
  const std::optional<ExportSummary> pt2 = pt2_of(request);
  const CorpusNeeds needs = needs_of(request, gpt, pt2);
  std::optional<trainer::RunFolder> folder;
  if (!in_trial()) folder.emplace(arguments.output, arguments.resume);
  const bool resumes = folder && folder->resumes();
  const auto saved = resumes ? trainer::SavedRun::peek(*folder) : std::nullopt;
  const std::string lora = describe_adapters(request);
  if (const std::string before = saved ? saved->state.get("lora", "") : lora; before != lora) {
    throw UsageError("the saved run had " + (before.empty() ? "no adapters" : before) +
                     "; resume with the same");
  }
  // A checkpoint that does not say counts as that of a run which exports.
  const bool owned_model = resumes && (!saved || saved->state.get("owns_model", true));
  if (!owned_model) protect_earlier_export(request, resumes);
  const Corpus data("--data", request.data, needs);
  std::optional<Corpus> eval_data;
  if (!request.eval_data.empty()) eval_data.emplace("--eval-data", request.eval_data, needs);
  if (arguments.eval_every && !eval_data) throw UsageError("--eval-every needs --eval-data");
  if ((arguments.best_metric || arguments.patience > 0) && !eval_data) {
    throw UsageError("--best-metric and --patience need --eval-data");
  }
  if (const std::string metric = arguments.best_metric.value_or("loss");
      metric != "loss" && metric != "min:loss") {
    throw UsageError(
        "--best-metric can only be loss here, which is all that the command evaluates");
  }
  if (request.sample_bytes > 0 && !data.is_text()) {
    throw UsageError(
        "--sample writes bytes, and this model learns tokens; leave it out, and generate from the "
        "exported model with transformers");
  }
  const trainer::ConfiguredValues configured = trainer::configured_values(arguments);
  const bool has_saved_rate = saved && saved->state.contains("trainer.learning_rate");
  if (!gpt && !arguments.learning_rate && !configured.learning_rate && !configured.warmup_max_lr &&
      !has_saved_rate) {
    arguments.assignments.emplace_back(trains_adapter(request) ? kAdapterRate : kFineTuningRate);
  }
  const bool draws = data.is_text() && !arguments.epochs && arguments.shuffle;
  if (draws) arguments.shuffle = false;

  trainer::ResolvedArguments resolved =
      trainer::resolve_arguments(arguments, draws ? kEndless : data.sequences(), ranks);
  if (!resolved.config.contains("optimizer.type")) resolved.supply_optimizer();
  config::Settings settings = config::resolve(resolved.config, {.world_size = ranks}).settings;
  if (pt2) require_batch_fits(request, *pt2, settings.batch.micro);
  return {.arguments = std::move(arguments),
          .settings = std::move(settings),
          .gpt = gpt,
          .pt2 = pt2,
          .lora = lora,
          .data = data,
          .eval_data = std::move(eval_data),
          .draws = draws,
          .resumes = resumes,
          .owns_model = owned_model || !(holds_model(model_folder(request)) ||
                                         holds_model(adapter_folder(request)))};
}

}  // namespace tessera::training
