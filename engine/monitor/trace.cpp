#include "engine/monitor/trace.h"

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/files/permissions.h"
#include "offload/memory_names.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

double microseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

/// Leaves an empty file with its permissions in its place.
void set_earlier_trace_aside(const std::filesystem::path& path) {
  std::error_code error;
  if (!is_regular_file(symlink_status(path, error)) || is_empty(path, error)) return;
  std::filesystem::path aside = path;
  for (int number = 1; exists(symlink_status(aside, error)); ++number) {
    aside = path;
    aside.replace_extension("." + std::to_string(number) + path.extension().string());
  }
  rename(path, aside, error);
  if (error) {
    files::refuse_file(path, "is an earlier trace that cannot be renamed: " + error.message(),
                       "choose another path for tessera.trace");
  }
  files::create_file(path, aside, {});
}

}  // namespace

Trace::Trace(std::filesystem::path path, int rank, int ranks)
    : path_(std::move(path)), rank_(rank) {
  if (ranks > 1) {
    path_.replace_extension(".rank" + std::to_string(rank) + path_.extension().string());
  }
  std::error_code ignored;  // Opening the file tells.
  std::filesystem::create_directories(path_.parent_path(), ignored);
  set_earlier_trace_aside(path_);
  file_.open(path_);
  constexpr std::array kLanes = {"compute", "collectives", "reads", "writes", "update"};
  for (size_t lane = 0; lane < kLanes.size(); ++lane) {
    write(Json{{"ph", "M"},
               {"name", "thread_name"},
               {"tid", lane},
               {"args", {{"name", kLanes[lane]}}}},
          Clock::now());
  }
  flush();
}

Trace::~Trace() { file_ << "\n]\n"; }

template <class Event>
void Trace::write(Event event, Clock::time_point time) {
  event["pid"] = rank_;
  event["ts"] = microseconds(time.time_since_epoch());
  const std::string line = event.dump(-1, ' ', false, Json::error_handler_t::replace);
  const std::lock_guard lock(mutex_);
  file_ << std::exchange(separator_, ",\n") << line;
}

void Trace::add(const offload::Span& span) {
  write(Json{{"ph", "X"},
             {"name", span.name},
             {"tid", static_cast<int>(span.lane)},
             {"dur", microseconds(span.end - span.begin)},
             {"args", {{"bytes", span.bytes}}}},
        span.begin);
}

void Trace::add(const WeightEvent& event) {
  const bool gather = event.action == WeightEvent::Action::gather;
  write(Json{{"ph", "i"},
             {"name", (gather ? "gather " : "release ") + event.module},
             {"tid", 0},
             {"args", {{"bytes", event.bytes}, {"total_bytes", event.total_bytes}}}},
        Clock::now());
  write(Json{{"ph", "C"}, {"name", "whole weights"}, {"args", {{"bytes", event.total_bytes}}}},
        Clock::now());
}

void Trace::add(const MemoryReport& report) {
  for (size_t tier = 0; tier < kMemoryTiers; ++tier) {
    Json peaks;
    for (size_t kind = 0; kind < kMemoryKinds; ++kind) {
      peaks[offload::kKindNames.at(kind)] = report.use.at(kind).at(tier).peak_bytes;
    }
    write(Json{{"ph", "C"},
               {"name", std::string("peak bytes: ") + offload::kTierNames.at(tier)},
               {"args", peaks}},
          Clock::now());
  }
}

void Trace::flush() {
  const std::lock_guard lock(mutex_);
  if (file_.flush()) return;
  throw FileError("cannot write the trace " + path_.string() + " (" + std::strerror(errno) +
                  "); choose another path for tessera.trace");
}

}  // namespace tessera
