#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "zero/shards.h"

// Note [Additive reduction]
// Nobody knows whether a gradient is a unit's last. So a reduction adds what has arrived since the
// one before, with zeros for the rest, and may be issued early or again. Below stage 2, a window of
// several micro-batches *holds* the other ranks' shards instead, and sends their sums once.
namespace tessera::zero {

/// What all ranks agree on before one backward.
struct BackwardPass {
  std::vector<float> factors;  ///< Of each rank's gradients. 0 drops them.
  bool holds = false;          ///< The same throughout a window.
  bool sends = true;
};

/// Sums the gradients of an accumulation window into the units. See Note [Additive reduction].
class Reducer {
 public:
  explicit Reducer(Shards& shards);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  // For the body of a call. The pass lasts until the call ends, since other ranks may still ask.
  void begin(BackwardPass pass);
  void take(const Parameter& parameter, const at::Tensor& gradient);
  /// Issues what is left.
  void end();
  /// After the call: lets go of the gradients that were on their way.
  void settle();

  /// What this rank has seen in the window, to be said at a meeting.
  std::string ballot() const;
  /// For the body of a call. Given all ranks' ballots, completes the owned gradients, and returns
  /// which parameters have one.
  std::vector<bool> complete(const Ballots& ballots);

  /// Starts a new window.
  void clear();
  /// Goes on with a window whose sums so far, for the `used` parameters, are in their units.
  void resume(const std::vector<bool>& used);

 private:
  struct Bucket;
  struct InFlight {
    offload::Fence done;
    std::shared_ptr<const Pieces> pieces;
  };

  void keep(Bucket& bucket, Piece piece);
  void issue(Bucket& bucket);
  void send_held(Bucket& bucket);
  Pieces& held_shards(Bucket& bucket);
  void flush(Bucket& bucket);
  void make_room(const Bucket& current);
  void track(offload::Fence done, std::shared_ptr<const Pieces> pieces);

  Shards& shards_;
  Sequencer& sequencer_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  std::vector<Bucket*> bucket_of_;  ///< By parameter.
  std::vector<uint8_t> used_;
  BackwardPass pass_;
  std::optional<c10::Stream> home_;  ///< The caller's, in whose order gradients are freed.
  offload::StreamSet sources_;       ///< Of this pass's gradients.
  std::vector<Bucket*> waiting_;     ///< Those with gradients, by their first arrival.
  int64_t waiting_numel_ = 0;
  std::deque<InFlight> in_flight_;
};

}  // namespace tessera::zero
