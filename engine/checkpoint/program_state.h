#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>
#include <vector>

#include "engine/checkpoint/checkpointable.h"
#include "zero/comm/ranks.h"

namespace tessera::checkpoints {

/// What a checkpoint holds for the program around the engine: the states that it has registered,
/// and the default generators.
class ProgramState final : public Checkpointable {
 public:
  ProgramState(const zero::Ranks& ranks, at::Device device);

  void add(const std::string& name, Stateful state);

  void save(SavePlan& plan, const SaveOptions& options) override;
  void plan_load(LoadPlan& plan, const Reader& reader, const LoadOptions& options) override;

 private:
  void plan_registered(LoadPlan& plan, const Reader& reader);
  void plan_generators(LoadPlan& plan, const Reader& reader) const;

  const zero::Ranks& ranks_;
  std::vector<at::Device> generators_{at::kCPU};
  std::map<std::string, Stateful> registered_;
};

}  // namespace tessera::checkpoints
