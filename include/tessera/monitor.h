#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "tessera/export.h"

namespace tessera {

/// One point of a curve, such as "Train/Samples/train_loss".
struct Measurement {
  std::string name;
  double value = 0;
  int64_t samples = 0;  ///< Trained on so far, which is DeepSpeed's horizontal axis.
  int64_t step = 0;
};

/// Receives what the engine measures, as the config's `csv_monitor` and `tensorboard` do. A
/// monitor that fails causes one warning, and is tried again at each point. With no monitor and no
/// `steps_per_print`, the engine neither copies nor reads the loss.
///
/// The built-in monitors treat their files as follows:
/// - A CSV file is named after its curve, with "_" for slashes, spaces and control characters, and
///   a number if the name is too long or taken. The value's column is named after the last part of
///   the curve's name, with a leading "'" if a spreadsheet would take it for a formula.
/// - Runs that share a folder append to it, and ".tessera-runs" records who wrote what.
/// - When training goes on after `load_checkpoint`, later points are dropped if they come from the
///   run that saved it, or from an earlier resume that never saved. Points of unknown origin stay,
///   and so do the saving run's if "latest" names a later checkpoint of that run.
/// - TensorBoard can only hide all points from a step on, so it hides none if another run has
///   points after the checkpoint.
class TESSERA_API Monitor {
 public:
  virtual ~Monitor() = default;

  /// Called on rank 0 alone, after each update and from `Engine::record`. It must not call the
  /// engine.
  virtual void write(std::span<const Measurement> measurements) = 0;
};

}  // namespace tessera
