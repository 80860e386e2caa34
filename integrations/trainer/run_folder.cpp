#include "integrations/trainer/run_folder.h"

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/files/file.h"
#include "tessera/error.h"

namespace tessera::trainer {
namespace {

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

std::string one_line(const nlohmann::ordered_json& object) {
  return object.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace

void JsonLines::cut(const std::filesystem::path& path, int64_t last_step) {
  std::error_code ignored;  // Writing tells.
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  std::uintmax_t kept = 0;
  std::ifstream earlier(path);
  for (std::string line; std::getline(earlier, line) && !earlier.eof(); kept += line.size() + 1) {
    const auto entry = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!entry.contains("step") || !(entry["step"] <= last_step)) break;
  }
  std::filesystem::resize_file(path, kept, ignored);
}

void JsonLines::write(const StepReport& report) {
  nlohmann::ordered_json line = {{"step", report.step},
                                 {"loss", report.loss},
                                 {"lr", report.lr},
                                 {"grad_norm", report.grad_norm},
                                 {"step_seconds", report.step_seconds},
                                 {"peak_rss_bytes", report.peak_rss_bytes}};
  if (!report.metrics.empty()) line["metrics"] = report.metrics;
  write_line(one_line(line));
}

void JsonLines::write(int64_t step, const Metrics& metrics) {
  nlohmann::ordered_json line = {{"step", step}};
  for (const auto& [name, value] : metrics) line[name] = value;
  write_line(one_line(line));
}

void JsonLines::write_line(const std::string& line) {
  if (!(out_ << line << '\n' << std::flush)) {
    throw FileError("cannot write " + path_.string() + ": " + std::strerror(errno));
  }
}

RunFolder::RunFolder(std::filesystem::path path, bool resume)
    : path_(std::move(path)), resume_tag_(newest_tag(checkpoints())) {
  if (!resume && !resume_tag_.empty()) {
    throw UsageError(
        checkpoints().string() +
        " holds an earlier run; add --resume to go on with it, or give another --output");
  }
  std::error_code ignored;
  const bool has_latest = std::filesystem::exists(checkpoints() / "latest", ignored);
  resumes_ = resume && (has_latest || !resume_tag_.empty());
  if (has_latest) resume_tag_.clear();
}

bool RunFolder::create() const {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error || !std::ofstream(metrics(), std::ios::app)) {
    throw UsageError("cannot write " + metrics().string() + ": " +
                     (error ? error.message() : std::strerror(errno)) +
                     "; give --output a folder that you can write to");
  }
  return std::filesystem::file_size(metrics(), error) > 0 && !error;
}

void RunFolder::describe(Config config, const TrainerArguments& arguments) const {
  const auto save = [this](const char* name, const Config& contents) {
    files::publish_text(path_ / name, contents.to_json() + '\n');
  };
  if (config.contains("comet.api_key")) config.assign("comet.api_key=null");
  save("resolved_config.json", config);
  Config rest;
  const auto add = [&](const char* name, const auto& value) {
    if (value) rest.set(name, *value);
  };
  add("steps", arguments.steps);
  add("epochs", arguments.epochs);
  add("learning_rate", arguments.learning_rate);
  add("weight_decay", arguments.weight_decay);
  add("warmup_steps", arguments.warmup_steps);
  rest.set("seed", arguments.seed).set("shuffle", arguments.shuffle);
  save("arguments.json", rest.set("drop_last", arguments.drop_last));
}

std::optional<int64_t> RunFolder::described_warmup() const try {
  return Config::from_file(path_ / "arguments.json").get<int64_t>("warmup_steps");
} catch (const Error&) {
  return {};
}

void require_saved(const Config& saved, const std::string& path, int64_t value) {
  if (saved.get(path, value) == value) return;
  throw UsageError(c10::str("the saved run had ", path.substr(path.rfind('.') + 1), " ",
                            saved.get<int64_t>(path), "; resume with the same"));
}

}  // namespace tessera::trainer
