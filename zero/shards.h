#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "zero/communicator.h"

namespace tessera::zero {

/// As a destination: every rank gets a copy.
inline constexpr int kEveryRank = -1;

/// A parameter as the engine hands it over.
struct ParameterSpec {
  std::string name;
  at::Tensor tensor;
  at::ScalarType dtype = at::kFloat;  ///< That it will have.
  bool frozen = false;                ///< It is not expected to train.
  bool persistent = false;            ///< It stays whole at stage 3.
  bool keep_storage = true;
  std::optional<std::string> unit = {};
  std::optional<FlatPlace> flat = {};  ///< A group has one dtype, `frozen` and `persistent`.
};

struct PlannedUnit {
  UnitLayout layout;
  UnitPlan plan;
};

/// Decides on the units, and allocates nothing.
std::vector<PlannedUnit> plan_units(std::span<const ParameterSpec> parameters, const Plan& plan);

/// One rank's share of a model: its units, and the ways to whole tensors and back.
class Shards {
 public:
  /// On rank 0, a parameter's first values: of its shape, on any device and of any dtype.
  using Source = std::function<at::Tensor(const Parameter&)>;

  /// Collective.
  Shards(Ranks& ranks, Plan plan, offload::OffloadContext& context);

  /// Inside a collective call. Takes the parameters over, a unit at a time.
  void fill(std::span<const ParameterSpec> specs, std::span<const PlannedUnit> units,
            const Source& source);

  Ranks& ranks() const { return ranks_; }
  const Plan& plan() const { return plan_; }
  /// Only while optimizers that step whole tensors have no state.
  void step_whole_tensors_on_the_device() { plan_.offloaded_state.reset(); }
  offload::OffloadContext& context() const { return context_; }
  Communicator& communicator() { return communicator_; }
  std::deque<Parameter>& parameters() { return parameters_; }
  std::deque<Unit>& units() { return units_; }

  /// Takes in the values of a parameter that has moved, and puts it back, maybe with a new
  /// storage. `whole` is its unit's gathered memory, if it has any.
  void adopt(Parameter& parameter, const at::Tensor& whole = {});

  /// Of contiguous tensors on one device. The result waits for it if it has to.
  std::function<std::vector<uint32_t>()> start_checksums(std::span<const at::Tensor> values) const;
  std::vector<uint32_t> checksums(std::span<const at::Tensor> values) const {
    return start_checksums(values)();
  }
  uint32_t checksum(const at::Tensor& values) const { return checksums({&values, 1}).front(); }

  // The rest is for `CollectiveOrder::run_collectives`. Flat tensors are in the order of the unit.

  /// Brings the owned parts that `read` gives, in full precision on `device`, together on rank
  /// `to`. The result is flat, and undefined on the other ranks.
  at::Tensor collect(const Parameter& parameter, int to, at::Device device,
                     const std::function<at::Tensor(Range)>& read);
  at::Tensor collect_values(const Parameter& parameter, int to, at::Device device);

  /// Hands each rank its owned part of `flat`, which rank `from` has, with these options.
  void distribute(const Parameter& parameter, int from, const at::Tensor& flat,
                  const at::TensorOptions& options,
                  const std::function<void(Range, const at::Tensor&)>& write);
  void distribute_values(const Parameter& parameter, int from, const at::Tensor& flat,
                         const at::TensorOptions& options);

  /// Gives every rank rank 0's `flat`, in full precision on the host, and touches no other
  /// parameter.
  void assign(Parameter& parameter, const at::Tensor& flat);

  /// Whether other ranks keep a copy of the weights that this one owns.
  bool has_copies(const Unit& unit) const { return unit.kept() != unit.owned(); }
  /// Starts to send them the owned weights.
  void all_gather_weights(Unit& unit);

 private:
  Ranks& ranks_;
  Plan plan_;
  offload::OffloadContext& context_;
  Communicator communicator_;
  std::deque<Parameter> parameters_;
  std::deque<Unit> units_;
};

}  // namespace tessera::zero
