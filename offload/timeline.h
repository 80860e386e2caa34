#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace tessera::offload {

enum class Lane { compute, collectives, reads, writes, update };

/// Some work, timed on the host. Unless the run is synchronous, an accelerator does it later.
struct Span {
  Lane lane = Lane::compute;
  std::string name;
  int64_t bytes = 0;
  std::chrono::steady_clock::time_point begin = {};
  std::chrono::steady_clock::time_point end = {};
};

/// May be empty. Called from any thread.
using SpanSink = std::function<void(const Span&)>;

/// Runs `work` and reports it as "<verb> <subject>".
template <class Work>
void timed(const SpanSink& sink, Lane lane, std::string_view verb, std::string_view subject,
           int64_t bytes, const Work& work) {
  if (!sink) return work();
  Span span{.lane = lane, .name = std::string(verb), .bytes = bytes};
  if (!subject.empty()) span.name.append(" ").append(subject);
  span.begin = std::chrono::steady_clock::now();
  work();
  span.end = std::chrono::steady_clock::now();
  sink(span);
}

}  // namespace tessera::offload
