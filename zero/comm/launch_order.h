#pragma once

// Note [Collectives in the background]
// NCCL may deadlock if ranks launch the collectives of two communicators in different orders. The
// all-gathers behind an overlapped update are launched when each rank's CPU gets to them, while its
// program goes on. They cannot be left to the first use of their weights instead, since a rank that
// evaluates alone needs the others'. So any other collective waits until all of them are launched:
// - one of the same world, by queueing on the same `CommStream`;
// - one of another world, by `await_others`;
// - one of LibTorch's ProcessGroupNCCL, by a callback on the event that it records for profilers.
// A program that calls NCCL itself calls `Engine::wait_for_update` first.
namespace tessera::zero {

class CommStream;

/// Lives from the queueing of a collective in the background until its launch.
class BackgroundLaunch {
 public:
  explicit BackgroundLaunch(const CommStream& stream);
  BackgroundLaunch(const BackgroundLaunch&) = delete;
  BackgroundLaunch& operator=(const BackgroundLaunch&) = delete;
  ~BackgroundLaunch();

  /// Blocks while any stream but `own`, which may be null, has one.
  static void await_others(const CommStream* own);

 private:
  const CommStream* stream_;
};

}  // namespace tessera::zero
