#include "engine/monitor/trial_report.h"

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "engine/config/node.h"
#include "engine/monitor/file_monitor.h"
#include "engine/monitor/trial.h"

namespace tessera::config {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelSize, parameters, trained, state_elements, opaque_elements)
}  // namespace tessera::config

namespace tessera::monitor {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrialPlan, ranks, pid, accelerator, model, other_bytes,
                                   given_config, resolved_config)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrialUpdate, applied, seconds, samples, device_bytes, host_bytes,
                                   nvme_bytes, unit_numel, read_micro_batch, first_batch_extent)

namespace {

using Json = nlohmann::json;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int next_engine() {
  static std::atomic<int> count = 0;
  return count++;
}

std::filesystem::path report_file(const std::filesystem::path& folder, int rank) {
  return folder / ("rank" + std::to_string(rank) + ".jsonl");
}

}  // namespace

Trial::Trial(int rank, const LogSink& log)
    : engine_(next_engine()), file_(report_file(variable(kTrialVariable), rank)) {
  if (variable(kTrialEngineVariable) == std::to_string(engine_)) {
    std::istringstream lines(variable(kTrialOverridesVariable));
    for (std::string line; std::getline(lines, line);) overrides_.push_back(line);
  }
  log(LogLevel::notice,
      std::string(kTrialVariable) +
          " is set, so this is a trial of tessera tune: nothing is saved or monitored" +
          (overrides_.empty() ? "" : ", and it overrides " + config::join(overrides_, ", ")));
}

Config Trial::apply(Config config) const {
  for (const std::string& assignment : overrides_) config.assign(assignment);
  return config;
}

void Trial::report(const std::variant<TrialPlan, TrialUpdate>& what) const {
  Json line = {{"engine", engine_}};
  std::visit([&](const auto& held) { line[what.index() == 0 ? "plan" : "update"] = held; }, what);
  append_to(file_, line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
}

TrialReader::TrialReader(std::filesystem::path folder, int ranks)
    : folder_(std::move(folder)), offsets_(ranks) {}

std::vector<TrialReport> TrialReader::read() {
  std::vector<TrialReport> reports;
  for (int rank = 0; rank < std::ssize(offsets_); ++rank) {
    std::ifstream lines(report_file(folder_, rank), std::ios::binary);
    lines.seekg(offsets_[rank]);
    // A line without its end is still being written.
    for (std::string text; std::getline(lines, text) && !lines.eof();) {
      offsets_[rank] += std::ssize(text) + 1;
      const Json line = Json::parse(text);
      TrialReport report{.engine = line.at("engine"), .rank = rank, .what = {}};
      if (line.contains("plan")) {
        report.what = line.at("plan").get<TrialPlan>();
      } else {
        report.what = line.at("update").get<TrialUpdate>();
      }
      reports.push_back(std::move(report));
    }
  }
  return reports;
}

}  // namespace tessera::monitor
