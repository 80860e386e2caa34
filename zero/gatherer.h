#pragma once

#include <array>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "zero/shards.h"

// Note [Gathering]
// C++ modules have no hooks, so weights are found in the arguments of operators. A unit is gathered
// into a slot when an operator first needs it, or earlier by the learned schedule, and released
// when newer ones need its room. The `CommStream` fills slots in order, and only after what the
// streams that used them have been given so far. See Note [The model's streams].
namespace tessera::zero {

struct OperatorCall;

/// Makes the weights of sharded units whole while they are used. See Note [Gathering].
class Gatherer {
 public:
  enum class Pass { forward, backward };

  Gatherer(Shards& shards, WeightSink sink);
  Gatherer(const Gatherer&) = delete;
  Gatherer& operator=(const Gatherer&) = delete;
  ~Gatherer();

  /// Inside a collective call. Runs `work`, whose operators may use the weights of any engine of
  /// these ranks. The last units of a forward keep their memory, as backward starts with them.
  static void run(Ranks& ranks, Pass pass, const std::function<void()>& work);

  /// Whether no other engine of these ranks has sharded weights.
  bool is_alone() const;

  /// By sharded unit, whether this rank's secondary shard is current. See Note [Secondary shards].
  std::vector<uint8_t> current_secondaries() const;
  /// Gathers from those that are so on `all` ranks, until it is called again.
  void use_secondaries(std::span<const std::vector<uint8_t>> all);

  /// For `CollectiveOrder::run_collectives`. Gathers a sharded unit until `unpin`, and returns its
  /// memory.
  at::Tensor pin(Unit& unit);
  /// Keeps this rank's shard of that memory.
  void unpin(Unit& unit);
  /// `Shards::adopt`, after which operators find the parameter by its new storage.
  void adopt(Parameter& parameter);

  /// Releases all but pinned units, writes those back, and outdates the secondary shards. Call it
  /// before the shards are used.
  void release_all();
  /// Between calls: frees the memory that no unit is using.
  void trim() { free_.clear(); }

 private:
  struct Slot;
  struct Registry;

  static Registry& registry();
  static void on_operator(const OperatorCall& call);

  void begin(Pass pass);
  void touch(Slot& slot);
  void write(Slot& slot, Parameter& parameter, uint32_t before);
  void audit(Slot& slot) const;
  uint32_t checksum_of(const Slot& slot, Range part) const;
  void issue(Slot& slot, bool wanted);
  void use(Slot& slot);
  void show(Slot& slot);
  void hide(Slot& slot);
  void release(Slot& slot);
  void release_down_to(int64_t numel);
  void end(Pass pass);
  at::Tensor take_memory(const Unit& unit);
  void give_back(const at::Tensor& memory);
  void report(WeightEvent::Action action, const Unit& unit);

  Shards& shards_;
  CollectiveOrder& order_;
  WeightSink sink_;
  std::map<const Unit*, std::unique_ptr<Slot>> slots_;
  int64_t largest_numel_ = 0;
  std::list<Slot*> used_;  ///< The most recently used last.
  int64_t used_numel_ = 0;
  std::deque<Slot*> prefetched_;
  int64_t prefetched_numel_ = 0;
  int64_t gathered_bytes_ = 0;
  /// A write through a pointer would be lost with the gathered copy. Some passes are audited for
  /// one.
  bool audits_ = false;
  std::array<int64_t, 2> forwards_{};  ///< Without gradients, and with them.
  std::map<std::pair<at::ScalarType, int64_t>, std::vector<at::Tensor>> free_;
};

}  // namespace tessera::zero
