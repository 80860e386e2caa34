#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "engine/checkpoint/reader.h"
#include "engine/core.h"

namespace tessera::checkpoints {

/// The changes that a load will make to an engine. Planning one verifies the bytes that it needs
/// and changes nothing, so whatever is refused leaves the engine as it was.
class Restoration {
 public:
  /// Leaves room to go on counting.
  static constexpr int64_t kMostCount = INT64_MAX / 2;
  using Write = std::function<void(Range, const at::Tensor&)>;

  Restoration(EngineCore& core, fs::path source) : core_(core), source_(std::move(source)) {}

  EngineCore& core() const { return core_; }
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
  void log_later(LogLevel level, std::string text);
  /// What `reader` has under `prefix` and any of the parameter's names, or null.
  const Stored* find(const Reader& reader, const std::string& prefix,
                     const zero::Parameter& parameter) const;
  /// Plans to stream this rank's owned part of `stored` to `write`, or zeros if that is null.
  void stream(const zero::Parameter& parameter, const Stored* stored, Write write);
  /// The same into an array of the parameter's unit.
  void stream_into(const zero::Parameter& parameter, const Stored* stored,
                   const std::function<offload::Array&()>& array);
  /// Has `match_model` give this parameter a master, though it does not train now.
  void keep_exact(size_t parameter) { exact_.insert(parameter); }
  /// Plans to load the parameters and buffers that `catalogue` has, and reports the others but the
  /// `excused`. If `strictness` names an option, any other is refused with that as the way out.
  LoadReport match_model(Catalogue catalogue, const std::vector<std::string>& excused,
                         const char* strictness);

  /// For the body of a call. Makes the changes once every rank has planned its own.
  void carry_out();

 private:
  EngineCore& core_;
  fs::path source_;
  std::set<size_t> exact_;
  std::set<size_t> replaced_;  ///< The parameters that the load brings.
  std::vector<std::function<void()>> changes_;
};

/// Verified.
at::Tensor read_whole(const Stored& stored);

}  // namespace tessera::checkpoints
