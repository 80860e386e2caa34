#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/model/model.h"
#include "zero/sharded_model.h"

namespace tessera {

/// Whole tensors out of a sharded model and into it, for the calls of `Engine` that have these
/// names. All is for use inside a collective call, and every rank must name the same parameters.
class WholeTensors {
 public:
  /// A part of a unit that this rank owns, in fp32 on the host.
  using ReadPart = std::function<at::Tensor(zero::Unit&, zero::Range)>;

  WholeTensors(Model& model, zero::ShardedModel& sharded) : model_(model), sharded_(sharded) {}

  /// Throws unless the ranks have named the same one.
  zero::Parameter& agree_on(const std::string& name) const;

  /// The parameters as `read` gives them, and rank 0's buffers.
  StateDict state_dict(const StateDictOptions& options, const ReadPart& read) const;
  at::Tensor get_parameter(const std::string& name) const;
  void set_parameter(const std::string& name, const at::Tensor& value) const;
  /// The window's sum times `scale`.
  at::Tensor get_gradient(const std::string& name, double scale) const;
  void with_gathered(const std::vector<std::string>& patterns,
                     const std::function<void()>& fn) const;

 private:
  Model& model_;
  zero::ShardedModel& sharded_;
};

}  // namespace tessera
