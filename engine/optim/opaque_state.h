#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "engine/optim/opaque.h"
#include "engine/optim/state.h"

namespace tessera::optim {

struct SerializedState;

/// An opaque optimizer's state, which is the entry in `state()` on the rank that steps a tensor.
/// Stand-ins are hollow copies of such an entry, so a rank that has none of its own gets none.
class OpaqueState : public State {
 public:
  /// `whom` names the optimizer in messages. Unless `is_new`, it may have been stepped before.
  OpaqueState(Optimizer& optimizer, std::string whom, const OpaqueStepper& stepper,
              zero::Shards& shards, bool is_new);
  ~OpaqueState() override;

  bool holds(size_t parameter) const override { return held_[parameter]; }
  void take_over() override;
  bool is_edited() const override;
  std::vector<StateChange> edits() const override;
  void show() override;
  void check(std::span<const StateChange> changes) override;
  void apply(std::span<const StateChange> changes) override;
  StateDict read(size_t parameter, const OptimizerOptions& options) override;

  /// Runs the optimizer's own code, which sees no stand-ins and whose changes are no edits.
  void run(const std::function<void()>& work);
  /// For `work`, if it steps or loads.
  void set_held(size_t parameter, bool held) { held_[parameter] = held; }

 private:
  using Entry = std::unique_ptr<OptimizerParamState>;

  /// What `state()` had for a parameter when the engine last left it.
  struct Seen {
    bool is_stand_in() const { return tensor.defined(); }

    const OptimizerParamState* entry = nullptr;
    at::Tensor tensor = {};  ///< All of a stand-in's, which it refers to `uses` - 1 times.
    size_t uses = 0;
  };

  void* address_of(size_t parameter) const;
  OptimizerParamState* entry_of(size_t parameter) const;
  bool is_here(size_t parameter) const;
  bool is_intact(size_t parameter) const;
  StateChange edit_of(size_t parameter) const;
  void note_entries();
  void add_stand_ins();
  void remember_first(size_t parameter, const OptimizerParamState& entry);
  void restart(size_t parameter);
  /// With `rehearses`, no tensor gets memory.
  void merge(const StateChange& change, SerializedState& contents, bool rehearses) const;
  std::vector<Entry> create(const std::vector<const StateChange*>& changes, bool rehearses);
  void write(std::span<const StateChange> changes, bool rehearses);

  Optimizer& optimizer_;
  std::string whom_;
  const OpaqueStepper& stepper_;
  zero::Shards& shards_;
  bool is_new_;
  std::vector<bool> held_;
  std::vector<Seen> seen_;
  /// The entries that the optimizer was built with, their tensors as one number each. Null where
  /// that is not known to be all.
  std::map<size_t, Entry> firsts_;
  bool taken_over_ = false;
  bool can_stand_in_ = true;
};

}  // namespace tessera::optim
