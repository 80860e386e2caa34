#pragma once

#include "tessera/checkpoints.h"

namespace tessera::checkpoints {

class LoadPlan;
class Reader;
struct SavePlan;

/// A part of an engine that has state of its own in a checkpoint. Both functions are for the body
/// of a call. docs/checkpoint-format.md lists what they write.
class Checkpointable {
 public:
  Checkpointable() = default;
  Checkpointable(const Checkpointable&) = delete;
  Checkpointable& operator=(const Checkpointable&) = delete;
  virtual ~Checkpointable() = default;

  virtual void save(SavePlan& plan, const SaveOptions& options) = 0;
  /// Verifies what it needs and changes nothing. Its changes go into `plan`, which `reader`
  /// outlives.
  virtual void plan_load(LoadPlan& plan, const Reader& reader, const LoadOptions& options) = 0;
};

}  // namespace tessera::checkpoints
