#include "engine/model/whole_tensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "engine/model/tensor_meta.h"
#include "tessera/error.h"

namespace tessera {

zero::Parameter& WholeTensors::agree_on(const std::string& name) const {
  zero::Parameter& parameter = sharded_.parameters()[model_.find(name)];
  sharded_.order().barrier("\"" + parameter.name + "\"");
  return parameter;
}

StateDict WholeTensors::state_dict(const StateDictOptions& options, const ReadPart& read) const {
  zero::Ranks& ranks = sharded_.ranks();
  const int to = options.rank0_only ? 0 : zero::kEveryRank;
  const bool mine = !options.rank0_only || ranks.rank() == 0;
  StateDict state;
  const auto insert = [&](const ModelTensor& tensor, const at::Tensor& value) {
    for (const std::string& name : tensor.names) state.insert(name, value);
  };
  const std::vector<LiveBuffer> buffers = model_.state_dict_buffers();
  std::vector<TensorMeta> metas;
  metas.reserve(buffers.size());
  for (const LiveBuffer& each : buffers) metas.push_back(TensorMeta::of(each.entry.tensor));
  metas = metas_of_rank_0(ranks.order(), metas);
  ranks.order().run_collectives(
      options.rank0_only ? "the weights for rank 0" : "the weights for all", [&] {
        for (const zero::Parameter& parameter : sharded_.parameters()) {
          const at::Tensor flat = sharded_.shards().collect(
              parameter, to, at::kCPU,
              [&](zero::Range part) { return read(*parameter.unit, part); });
          if (mine) insert(model_.parameters()[parameter.index], parameter.shape(flat));
        }
        for (size_t i = 0; i < metas.size(); ++i) {
          const ModelTensor& buffer = buffers[i].entry;
          at::Tensor own = buffer.tensor.detach();
          if (TensorMeta::of(own) != metas[i]) own = at::empty(metas[i].sizes, metas[i].dtype);
          const bool narrow = own.scalar_type() == at::kHalf || own.scalar_type() == at::kBFloat16;
          const at::Tensor value =
              own.to(at::kCPU, narrow ? at::kFloat : own.scalar_type(), false, /*copy=*/true);
          if (!options.rank0_only && value.layout() == at::kStrided) ranks.broadcast(value, 0);
          if (mine) insert(buffer, value);
        }
      });
  return state;
}

at::Tensor WholeTensors::get_parameter(const std::string& name) const {
  at::Tensor value;
  const zero::Parameter& parameter = agree_on(name);
  sharded_.replicas().require_same({&parameter.index, 1});
  sharded_.order().run_collectives("its value", [&] {
    value =
        parameter.shape(sharded_.shards().collect_values(parameter, zero::kEveryRank, at::kCPU));
  });
  return value;
}

void WholeTensors::set_parameter(const std::string& name, const at::Tensor& value) const {
  zero::Parameter& parameter = agree_on(name);
  at::Tensor flat;
  if (sharded_.ranks().rank() == 0) {
    if (!value.defined() || value.sizes() != at::IntArrayRef(parameter.sizes)) {
      throw UsageError(c10::str("Engine::set_parameter: \"", name, "\" needs a value of shape ",
                                at::IntArrayRef(parameter.sizes), " on rank 0, and got ",
                                value.defined() ? c10::str(value.sizes()) : "none"));
    }
    flat = parameter.flatten(value).to(at::kCPU, parameter.unit->full_precision(), false,
                                       /*copy=*/true);
  }
  sharded_.order().run_collectives("its value", [&] {
    sharded_.shards().assign(parameter, flat);
    sharded_.context().finish();
  });
  parameter.tensor.unsafeGetTensorImpl()->bump_version();
}

at::Tensor WholeTensors::get_gradient(const std::string& name, double scale) const {
  const zero::Parameter& parameter = agree_on(name);
  at::Tensor gradient;
  if (!sharded_.reducer().complete()[parameter.index]) return gradient;
  sharded_.order().run_collectives("its gradient", [&] {
    const auto read = [&](zero::Range part) {
      return zero::read_floats(parameter.unit->gradients(), part, at::kCPU).mul_(scale);
    };
    gradient =
        parameter.shape(sharded_.shards().collect(parameter, zero::kEveryRank, at::kCPU, read));
  });
  return gradient;
}

void WholeTensors::with_gathered(const std::vector<std::string>& patterns,
                                 const std::function<void()>& fn) const {
  const std::vector<size_t> chosen = model_.select("Engine::with_gathered", patterns);
  std::vector<zero::Unit*> units;
  std::map<zero::Unit*, at::Tensor> pinned;
  const auto unpin = c10::make_scope_exit([&] {
    for (zero::Unit* unit : units) sharded_.gatherer().unpin(*unit);
  });
  sharded_.order().run_collectives("the gathering of " + c10::Join(", ", patterns), [&] {
    for (const size_t index : chosen) {
      zero::Unit* unit = sharded_.parameters()[index].unit;
      if (!unit->plan().shards_weights || pinned.contains(unit)) continue;
      pinned.emplace(unit, sharded_.gatherer().pin(*unit));
      units.push_back(unit);
    }
  });
  sharded_.replicas().watch(pinned, chosen, [&] {
    fn();
    model_.adopt_moved_buffers();
    sharded_.adopt_moved();
    sharded_.order().run_collectives("rank 0's edits", [&] {
      for (const size_t index : chosen) {
        const zero::Parameter& parameter = sharded_.parameters()[index];
        // Not through the parameter itself, whose version must stay as autograd saw it.
        sharded_.ranks().broadcast(parameter.flatten(parameter.tensor.variable_data()), 0);
      }
    });
  });
}

}  // namespace tessera
