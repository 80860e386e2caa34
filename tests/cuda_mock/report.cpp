// Settings, counts, the report and the trace.

#include <execinfo.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "tests/cuda_mock/mock.h"

namespace mock {
namespace {

/// A file of this process in $MOCK_OUT, or else standard error.
int output(const char* extension) {
  const char* folder = getenv("MOCK_OUT");
  if (folder == nullptr) return STDERR_FILENO;
  const std::string path = std::string(folder) + "/rank" + std::to_string(setting("RANK", 0)) +
                           "." + std::to_string(getpid()) + extension;
  return open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

void print_stack(int file) {
  void* frames[48];
  backtrace_symbols_fd(frames, backtrace(frames, 48), file);
}

int64_t cpu_microseconds() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000 + usage.ru_utime.tv_usec +
         usage.ru_stime.tv_usec;
}

/// The process that the counts are of. A child that it forks has only a copy of them.
std::atomic<pid_t> counted = 0;

__attribute__((destructor)) void report_at_exit() {
  if (counted != 0 && counted != getpid()) return;
  const Lock lock;
  if (!state().contexts.empty()) report("exit");
}

}  // namespace

State& state() {
  static auto* const only = new State;  // Libraries call in until the very end.
  return *only;
}

int64_t setting(const char* name, int64_t otherwise) {
  const char* value = getenv(name);
  return value != nullptr ? atoll(value) : otherwise;
}

void count(const std::string& name, cudaStream_t stream, int64_t bytes, const char* detail) {
  if (counted == 0) counted = getpid();
  ++state().counts[name];
  if (bytes != 0) state().counts[name + ".bytes"] += bytes;
  static const int64_t level = setting("MOCK_TRACE", 0);
  if (level == 0) return;
  static const int file = output(".trace");
  dprintf(file, "%s thread=%d stream=%d bytes=%ld %.200s\n", name.c_str(), gettid() - getpid(),
          id_of(stream), bytes, detail);
  if (level > 1 && name.starts_with("sync.")) print_stack(file);
}

void change_level(const std::string& name, int64_t change) {
  int64_t& peak = state().counts[name + ".peak"];
  peak = std::max(peak, state().counts[name + ".now"] += change);
}

void complain(const char* function, const char* problem) {
  count("invalid", nullptr, 0, problem);
  fprintf(stderr, "mock: %s: %s\n", function, problem);
  print_stack(STDERR_FILENO);
}

void report(const char* when) {
  static const int file = output(".jsonl");
  std::string line = std::string("{\"when\": \"") + when + "\", \"contexts\": \"";
  for (const int device : state().contexts) line += std::to_string(physical_device(device));
  line += "\", \"cpu_us\": " + std::to_string(cpu_microseconds());
  line += ", \"seconds\": " + std::to_string(now());
  for (const auto& [name, value] : state().counts) {
    line.append(", \"").append(name).append("\": ").append(std::to_string(value));
  }
  dprintf(file, "%s}\n", line.c_str());
}

}  // namespace mock

/// For a program that finds it with dlsym: reports now, with `when` as the line's label.
extern "C" void mock_report(const char* when) {
  const mock::Lock lock;
  mock::report(when);
}
