#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>

#include "offload/timeline.h"
#include "tessera/memory.h"

namespace tessera {

/// One rank's timeline, streamed to a file in Chrome's trace format. Thread-safe.
class Trace {
 public:
  /// With several ranks, "trace.json" becomes "trace.rank0.json" and so on. An earlier trace of
  /// that name is kept under the first free number: "trace.1.json".
  Trace(std::filesystem::path path, int rank, int ranks);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  void add(const offload::Span& span);
  void add(const WeightEvent& event);
  void add(const MemoryReport& report);
  /// Writes out what is buffered. Throws `FileError` if anything could not be written.
  void flush();

 private:
  template <class Event>
  void write(Event event, std::chrono::steady_clock::time_point time);

  std::filesystem::path path_;
  int rank_;
  std::mutex mutex_;
  std::ofstream file_;
  const char* separator_ = "[\n";
};

}  // namespace tessera
