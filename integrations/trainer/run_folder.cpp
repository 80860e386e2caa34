#include "integrations/trainer/run_folder.h"

#include <fcntl.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/checkpoint/folder.h"
#include "engine/config/secrets.h"
#include "integrations/earlier_path.h"
#include "tessera/error.h"

namespace tessera::trainer {
namespace {

bool has_checkpoint(const std::filesystem::path& folder) try {
  return checkpoints::find_checkpoint(folder).has_value();
} catch (const FileError&) {
  return true;  // Loading it tells what is wrong.
}

/// The size of the whole lines at the file's start that are of the steps up to `last_step`.
int64_t bytes_up_to(const std::filesystem::path& path, int64_t last_step) {
  int64_t bytes = 0;
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line) && !lines.eof(); bytes += std::ssize(line) + 1) {
    const auto entry = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!entry.contains("step") || !(entry["step"] <= last_step)) break;
  }
  return bytes;
}

std::string one_line(const nlohmann::ordered_json& object) {
  return object.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace

void JsonLines::cut(const std::filesystem::path& path, int64_t last_step) {
  std::error_code ignored;  // Writing tells.
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  std::filesystem::resize_file(path, bytes_up_to(path, last_step), ignored);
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

RunFolder::Lock::Lock(const RunFolder& folder)
    : lock_(files::Descriptor(
                open((folder.path_ / ".lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)),
            /*patience=*/{}) {
  if (!lock_.timed_out()) return;
  throw UsageError("another run is training into " + folder.path_.string() +
                   "; end that one, or give another --output");
}

RunFolder::RunFolder(std::filesystem::path path, bool resume)
    : path_(std::move(path)), resumes_(resume && has_checkpoint(checkpoints())) {
  if (!resume) require_no_checkpoint();
}

void RunFolder::require_no_checkpoint() const {
  if (!has_checkpoint(checkpoints())) return;
  throw UsageError(
      checkpoints().string() +
      " holds an earlier run; add --resume to go on with it, or give another --output");
}

void RunFolder::create() const {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (!error && std::ofstream(metrics(), std::ios::app)) return;
  throw UsageError("cannot write " + metrics().string() + ": " +
                   (error ? error.message() : std::strerror(errno)) +
                   "; give --output a folder that you can write to");
}

std::optional<std::filesystem::path> RunFolder::rewind(std::optional<int64_t> step) const {
  const int64_t last_step = step.value_or(-1);
  std::map<std::filesystem::path, std::string> texts;
  const auto keep = [&](const std::filesystem::path& path, bool is_log) {
    if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return;
    const files::InputFile file(path);
    const int64_t start = is_log ? bytes_up_to(path, last_step) : 0;
    if (start < file.size()) texts[path] = file.read_text(start, file.size() - start);
  };
  for (const auto& log : {metrics(), evaluations()}) keep(log, /*is_log=*/true);
  if (step && texts.empty()) return {};
  for (const auto& other : {resolved_config(), other_arguments()}) keep(other, /*is_log=*/false);
  if (texts.empty()) return {};

  std::filesystem::path earlier = earlier_path(path_ / "");
  files::create_folder(earlier);
  for (const auto& [path, text] : texts) {
    files::publish_text(earlier / path.filename(), text, {path});
  }
  for (const auto& log : {metrics(), evaluations()}) JsonLines::cut(log, last_step);
  return earlier;
}

void RunFolder::describe(const Config& config, const TrainerArguments& arguments) const {
  const auto source = config::Access::root(arguments.config).origin.file;
  files::publish_text(resolved_config(), config::without_secrets(config).to_json() + '\n',
                      {source ? *source : ""});
  Config rest;
  const auto add = [&](const char* name, const auto& value) {
    if (value) rest.set(name, *value);
  };
  add("steps", arguments.steps);
  add("epochs", arguments.epochs);
  add("learning_rate", arguments.learning_rate);
  add("weight_decay", arguments.weight_decay);
  add("warmup_steps", arguments.warmup_steps);
  add("best_metric", arguments.best_metric);
  add("patience", arguments.patience);
  add("min_delta", arguments.min_delta);
  rest.set("seed", arguments.seed).set("shuffle", arguments.shuffle);
  rest.set("drop_last", arguments.drop_last).set("deterministic", arguments.deterministic);
  files::publish_text(other_arguments(), rest.to_json() + '\n');
}

std::optional<int64_t> RunFolder::described_warmup() const try {
  return Config::from_file(other_arguments()).get<int64_t>("warmup_steps");
} catch (const Error&) {
  return {};
}

void require_saved(const Config& saved, const std::string& path, int64_t value) {
  if (saved.get(path, value) == value) return;
  throw UsageError(c10::str("the saved run had ", path.substr(path.rfind('.') + 1), " ",
                            saved.get<int64_t>(path), "; resume with the same"));
}

}  // namespace tessera::trainer
