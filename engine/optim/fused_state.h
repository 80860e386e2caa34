#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <typeinfo>

#include "engine/model/model.h"
#include "engine/optim/state.h"

namespace tessera::optim {

/// A fused optimizer's state, which rests in the shards. Each of its entries is a stand-in, with
/// the true count of steps.
class FusedState : public State {
 public:
  /// `whom` names the optimizer in messages.
  FusedState(Optimizer& optimizer, std::string whom, const Model& model, zero::Shards& shards);
  ~FusedState() override;

  bool holds(size_t parameter) const override { return held_[parameter]; }
  void take_over() override;
  bool is_edited() const override;
  std::vector<StateChange> edits() const override;
  void show() override;
  void check(std::span<const StateChange> changes) override;
  void apply(std::span<const StateChange> changes) override;
  StateDict read(size_t parameter, const OptimizerOptions& options) override;

  /// For an update or a load, which writes the shards itself. Call `show` after it.
  void set_held(size_t parameter, bool held) { held_[parameter] = held; }

  /// Where an entry of one of LibTorch's classes has its fields, by the slots of its rule.
  struct Fields {
    int64_t* steps = nullptr;
    std::array<at::Tensor*, kernels::kStateSlots> slots = {};
  };

 private:
  /// A stand-in, and what it held when it was last brought up to date.
  struct Shown {
    const OptimizerParamState* entry = nullptr;
    Fields fields = {};
    int64_t steps = 0;
    std::array<at::Tensor, kernels::kStateSlots> slots = {};
  };

  OptimizerParamState* entry_of(size_t parameter) const;
  bool is_in_place(size_t parameter, const Shown& shown) const;
  bool is_intact(size_t parameter, const Shown& shown) const;
  StateChange edit_of(size_t parameter, OptimizerParamState& entry) const;
  void show_anew(size_t parameter);
  double first_value(int slot) const;
  void fill(const zero::Parameter& parameter, int slot, double value);
  void make(const StateChange& change);

  Optimizer& optimizer_;
  std::string whom_;
  const Model& model_;
  zero::Shards& shards_;
  kernels::Rule widest_;  ///< Its rule, with all that makes it keep more state switched on.
  std::vector<bool> held_;
  std::map<size_t, Shown> shown_;
  const std::type_info* stand_in_type_ = nullptr;
  bool taken_over_ = false;
};

}  // namespace tessera::optim
