#include "integrations/train/plan.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "engine/config/resolve.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

constexpr double kDefaultRate = 6e-4;
constexpr int64_t kDefaultMicroBatch = 8;

/// Empty where the key is absent, "auto" or malformed. Resolving the config reports the last.
std::optional<double> number_at(const Config& config, std::string_view path) {
  try {
    return config.get<double>(path);
  } catch (const ConfigError&) {
    return {};
  }
}

/// Gives each "auto" the value that Hugging Face's Trainer would take from its own arguments.
void fill_autos(Config& config, int64_t steps, std::vector<std::string>& notices) {
  std::string filled;
  const auto fill = [&](const std::string& path, const auto& value) {
    const std::string before = config.to_json();
    if (config.fill_auto(path, value).to_json() == before) return;
    filled += (filled.empty() ? "" : ", ") + path + "=" + nlohmann::json(value).dump();
  };
  const double rate =
      number_at(config, "optimizer.params.lr")
          .value_or(number_at(config, "scheduler.params.warmup_max_lr").value_or(kDefaultRate));
  if (!number_at(config, "train_batch_size")) {
    fill("train_micro_batch_size_per_gpu", kDefaultMicroBatch);
  }
  fill("gradient_clipping", 1.0);
  fill("fp16.enabled", false);
  fill("bf16.enabled", false);
  fill("optimizer.params.lr", rate);
  fill("optimizer.params.betas", std::vector<double>{0.9, 0.999});
  fill("optimizer.params.eps", 1e-8);
  fill("optimizer.params.weight_decay", 0.0);
  fill("scheduler.params.warmup_min_lr", 0.0);
  fill("scheduler.params.warmup_max_lr", rate);
  fill("scheduler.params.warmup_num_steps", (steps + 9) / 10);
  fill("scheduler.params.total_num_steps", steps);
  if (!filled.empty()) notices.push_back("filled \"auto\": " + filled);
}

/// Keeps what the config, or a --set, already has under optimizer.params.
void supply_optimizer(Config& config, std::vector<std::string>& notices) {
  if (config.contains("optimizer.type")) return;
  config.set("optimizer.type", "AdamW");
  if (!config.contains("optimizer.params.lr")) config.set("optimizer.params.lr", kDefaultRate);
  notices.emplace_back("the config names no optimizer; using AdamW");
}

std::filesystem::path prepare_metrics(const Request& request, std::vector<std::string>& notices) {
  const std::filesystem::path folder = request.output;
  std::filesystem::path file = folder / "metrics.jsonl";
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error || !std::ofstream(file, std::ios::app)) {
    throw UsageError("cannot write " + file.string() + ": " +
                     (error ? error.message() : std::strerror(errno)) +
                     "; give --output a folder that you can write to");
  }
  if (!request.resume && std::filesystem::file_size(file, error) > 0 && !error) {
    notices.push_back("replacing " + file.string() + " of an earlier run");
  }
  return file;
}

/// That of the highest step, or empty if there is no checkpoint.
std::string newest_tag(const std::filesystem::path& checkpoints) {
  std::string newest;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(checkpoints, ignored)) {
    const std::string tag = entry.path().filename();
    if (tag.starts_with("global_step") &&
        std::filesystem::exists(entry.path() / "manifest.json", ignored) &&
        std::pair(tag.size(), tag) > std::pair(newest.size(), newest)) {
      newest = tag;
    }
  }
  return newest;
}

}  // namespace

Plan make_plan(const Request& request, Place place) {
  const auto model = models::GptSpec::parse(request.model, request.seq_len);
  Config config = request.config;
  std::vector<std::string> notices;
  fill_autos(config, request.steps, notices);
  supply_optimizer(config, notices);
  config::Settings settings = config::resolve(config, {.world_size = place.world_size}).settings;
  TextData data(request.data, model, request.seed);
  std::filesystem::path checkpoints = std::filesystem::path(request.output) / "checkpoints";
  std::string newest = newest_tag(checkpoints);
  if (!request.resume && !newest.empty()) {
    throw UsageError(
        checkpoints.string() +
        " holds an earlier run; add --resume to go on with it, or give another --output");
  }
  std::error_code ignored;
  if (std::filesystem::exists(checkpoints / "latest", ignored)) newest.clear();
  std::filesystem::path metrics = place.rank == 0 ? prepare_metrics(request, notices) : "";
  return {config,
          std::move(settings),
          model,
          std::move(data),
          std::move(checkpoints),
          std::move(newest),
          std::move(metrics),
          std::move(notices)};
}

}  // namespace tessera::training
