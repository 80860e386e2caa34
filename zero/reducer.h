#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "zero/shards.h"

// Note [Additive reduction]
// Nobody knows whether a gradient is a unit's last. So a reduction adds what has arrived since the
// one before, with zeros for the rest, and may be issued early or again. Below stage 2, a window of
// several micro-batches *holds* the other ranks' shards instead, as under DDP's no_sync, and sends
// their sums once. At stage 0 an all-gather follows each reduce-scatter, which makes an all-reduce.
namespace tessera::zero {

/// What all ranks agree on before one backward.
struct BackwardPass {
  std::vector<double> factors;  ///< Of each rank's gradients. 0 drops them.
  bool no_sync = false;         ///< Gradients are held. The same throughout a window.
  bool sends = true;
  bool last = true;          ///< The window is expected to end with it.
  double window_weight = 1;  ///< The window's sums over all ranks are then so many times a mean.
};

/// What one rank has seen in a window.
struct GradientUsage {
  static auto fields(auto& self) { return std::tie(self.used, self.held, self.order); }

  std::vector<uint8_t> used;  ///< By parameter: it has had a gradient.
  std::vector<uint8_t> held;  ///< By unit: some of its gradients have not been sent, to its shard
                              ///< group or to its replicas.
  /// The units that have had gradients, from the last to get one to the first. Autograd retraces
  /// the forward, so that is the order in which the forward first used them.
  std::vector<int32_t> order;
};

/// Sums the gradients of an accumulation window into the units. See Note [Additive reduction].
class Reducer {
 public:
  explicit Reducer(Shards& shards);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  // Inside a collective call. The pass lasts until the call ends, since other ranks may still ask.
  void begin(BackwardPass pass);
  void take(const Parameter& parameter, const at::Tensor& gradient);
  /// Issues what is left.
  void end();
  /// After the call: lets go of the gradients that were on their way.
  void settle();

  /// Whether this rank's shard of the parameter's gradient holds sums of this window, or zeros.
  bool has_sums(size_t parameter) const;
  GradientUsage usage() const;
  /// Which parameters have had a gradient on some rank.
  static std::vector<bool> used_by_any(std::span<const GradientUsage> all);
  /// Every unit once, in about the order in which the ranks' next forward will need them.
  static std::vector<int32_t> forward_order(std::span<const GradientUsage> all);
  /// Inside a collective call. Sends what any rank still holds, and returns whether there was some.
  bool send_rest(std::span<const GradientUsage> all);
  /// Inside a collective call. Completes the owned gradients, and returns `used_by_any`.
  std::vector<bool> complete();

  /// Starts a new window.
  void clear();
  /// Goes on with a window whose sums so far, for the `used` parameters, are in their units.
  void resume(const std::vector<bool>& used);

 private:
  struct Bucket;
  struct InFlight {
    offload::Event done;
    std::shared_ptr<const GradSlices> slices;
  };

  void keep(Bucket& bucket, GradSlice slice);
  void issue(Bucket& bucket);
  offload::Event reduce_scatter(Bucket& bucket, std::shared_ptr<const GradSlices> slices,
                                at::ScalarType dtype, std::vector<double> factors, bool last);
  void send_held(Bucket& bucket, bool last);
  /// For a contribution to the bucket's sums: whether it adds to what is there.
  static bool keeps_sums(Bucket& bucket);
  GradSlices& held_shards(Bucket& bucket);
  void flush(Bucket& bucket);
  void make_room(const Bucket& current);
  void track(offload::Event done, std::shared_ptr<const GradSlices> slices);

  Shards& shards_;
  CollectiveOrder& order_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  std::vector<Bucket*> bucket_of_;  ///< By parameter.
  std::vector<uint8_t> used_;
  int64_t gradients_taken_ = 0;
  BackwardPass pass_;
  std::optional<c10::Stream> home_;  ///< The caller's, in whose order gradients are freed.
  offload::StreamSet sources_;       ///< Of this pass's gradients.
  std::vector<Bucket*> waiting_;     ///< Those with gradients, by their first arrival.
  int64_t waiting_numel_ = 0;
  std::deque<InFlight> in_flight_;
};

}  // namespace tessera::zero
