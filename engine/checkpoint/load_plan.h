#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "engine/checkpoint/reader.h"
#include "tessera/checkpoints.h"
#include "zero/sharded_model.h"

namespace tessera::checkpoints {

/// The changes that a load will make to an engine. Planning one verifies the bytes that it needs
/// and changes nothing, so whatever is refused leaves the engine as it was.
class LoadPlan {
 public:
  /// Leaves room to go on counting.
  static constexpr int64_t kMostCount = INT64_MAX / 2;
  using Write = std::function<void(Range, const at::Tensor&)>;

  LoadPlan(fs::path source, const LogSink& log)
      : report{source}, source_(std::move(source)), log_(log) {}

  const fs::path& source() const { return source_; }
  [[noreturn]] void refuse(const std::string& cause, std::string_view remedy) const;
  /// For a manifest that has passed its checksum, yet says what no save would have.
  [[noreturn]] void refuse_manifest(const std::string& cause) const;

  /// A whole number of the manifest, which is refused unless it lies in this range.
  int64_t count(const Json& object, const char* key, int64_t least = 0,
                int64_t most = kMostCount) const;
  /// The same for any number of 0 or more.
  double amount(const Json& object, const char* key) const;

  void later(std::function<void()> change) { changes_.push_back(std::move(change)); }
  template <class Value>
  void assign_later(Value& target, Value value) {
    later([&target, value] { target = value; });
  }
  void log_later(LogLevel level, std::string text);
  /// Plans to stream this rank's owned part of `stored` to `write`, or zeros if that is null.
  void stream(const zero::Parameter& parameter, const Stored* stored, Write write);
  /// The same into an array of the parameter's unit.
  void stream_into(const zero::Parameter& parameter, const Stored* stored,
                   const std::function<offload::Array&()>& array);
  /// Says that the load brings all of this parameter's values.
  void note_replaced(size_t parameter) { replaced_.insert(parameter); }

  // Inside a collective call, in this order.

  /// Returns once every rank has planned its own changes, and they can be made.
  void agree(zero::ShardedModel& sharded) const;
  void carry_out(zero::ShardedModel& sharded) const;

  LoadReport report;

 private:
  fs::path source_;
  const LogSink& log_;
  std::set<size_t> replaced_;
  std::vector<std::function<void()>> changes_;
};

/// The saved rank whose buffers and registered states this one takes.
int counterpart(const zero::Ranks& ranks, const Reader& reader);

/// The start of a refusal of `stored` for its shape.
std::string shapes_of(const std::string& name, at::IntArrayRef sizes, const Stored& stored);
void require_shape(const std::string& name, at::IntArrayRef sizes, const Stored& stored,
                   const fs::path& source);

/// Verified.
at::Tensor read_whole(const Stored& stored);

}  // namespace tessera::checkpoints
