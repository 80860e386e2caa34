#include "engine/ema_weights.h"

#include <ATen/ops/empty.h>

#include <array>
#include <charconv>
#include <set>

#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"
#include "engine/model/whole_tensors.h"
#include "tessera/error.h"

namespace tessera {
namespace {

std::string shortest_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

}  // namespace

void EmaWeights::each_chunk(Average& average, const Visit& visit) {
  for (zero::Unit& unit : sharded_.units()) {
    for (const zero::Range& part : unit.owned().chunks(sharded_.context().options().chunk_numel)) {
      visit(unit, *average.arrays.at(&unit), part, unit.placement().state.device);
    }
  }
  sharded_.context().finish();
}

std::shared_ptr<Average> EmaWeights::add(const std::string& name,
                                         const std::function<void()>& check) {
  auto average = std::make_shared<Average>();
  calls_.on_shards("Ema", [&] {
    check();
    if (!named_[name].expired()) {
      throw UsageError("this engine has an Ema \"" + name +
                       "\" already; give this one another name");
    }
    named_[name] = average;
    for (zero::Unit& unit : sharded_.units()) average->arrays[&unit] = unit.add_state();
    each_chunk(*average,
               [](zero::Unit& unit, offload::Array& array, zero::Range part, at::Device device) {
                 array.write(part, unit.read_values(part, device));
               });
  });
  return average;
}

void EmaWeights::update(Average& average, double decay) {
  calls_.require_between_calls("Ema::update");
  calls_.on_shards("Ema::update", [&] {
    // Each rank averages its own shards, so with two decays they would no longer fit together.
    sharded_.order().barrier("an average with the decay " + shortest_text(decay));
    each_chunk(average,
               [&](zero::Unit& unit, offload::Array& array, zero::Range part, at::Device device) {
                 offload::Lease lease = array.lease(part, offload::Access::modify, device);
                 lease[part].lerp_(unit.read_values(part, device), 1 - decay);
                 lease.finish();
               });
  });
}

void EmaWeights::with_weights(Average& average, const std::function<void()>& fn) {
  calls_.require_between_calls("Ema::with_weights");
  // Each rank sets aside all that it keeps, so that it can restore them whatever the others do.
  std::vector<std::pair<zero::Unit*, at::Tensor>> own_weights;
  const auto restore = [&] {
    if (calls_.state() == EngineState::ema_swapped) calls_.enter(EngineState::ready);
    sharded_.wait();
    for (const auto& [unit, weights] : own_weights) unit->weights().write(unit->kept(), weights);
    sharded_.context().finish();
  };
  try {
    calls_.on_shards("Ema::with_weights", [&] {
      for (zero::Unit& unit : sharded_.units()) {
        const at::Tensor weights = at::empty({unit.kept().size()}, unit.plan().dtype);
        unit.weights().read(unit.kept(), weights);
        own_weights.emplace_back(&unit, weights);
      }
      each_chunk(average, [](zero::Unit& unit, offload::Array& array, zero::Range part,
                             at::Device device) {
        unit.weights().write(part, zero::read_floats(array, part, device).to(unit.plan().dtype));
      });
      sharded_.all_gather_weights("the averaged weights");
    });
    calls_.enter(EngineState::ema_swapped);
    fn();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

StateDict EmaWeights::state_dict(Average& average, const StateDictOptions& options) {
  StateDict state;
  calls_.on_shards("Ema::state_dict", [&] {
    state =
        WholeTensors(model_, sharded_).state_dict(options, [&](zero::Unit& unit, zero::Range part) {
          return zero::read_floats(*average.arrays.at(&unit), part, at::kCPU);
        });
  });
  return state;
}

void EmaWeights::save(checkpoints::SavePlan& plan, const SaveOptions& /*options*/) {
  checkpoints::Json& names = plan.common["averages"] = checkpoints::Json::array();
  for (const auto& [name, held] : named_) {
    const std::shared_ptr<Average> average = held.lock();
    if (!average) continue;
    names.push_back(name);
    for (const zero::Parameter& parameter : sharded_.parameters()) {
      plan.add_shard(checkpoints::ema_prefix(name) + parameter.name, parameter,
                     *average->arrays.at(parameter.unit));
    }
  }
}

void EmaWeights::plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                           const LoadOptions& options) {
  if (options.load_module_only) return;
  const auto warn = [&](const std::string& text) { plan.log_later(LogLevel::warning, text); };
  std::set<std::string> saved = reader.manifest().at("averages");
  for (const auto& [name, held] : named_) {
    const std::shared_ptr<Average> average = held.lock();
    if (!average) continue;
    if (saved.erase(name) == 0) {
      warn("the checkpoint has no Ema \"" + name + "\"; construct it after loading");
    }
    for (const zero::Parameter& parameter : sharded_.parameters()) {
      const checkpoints::Stored* stored =
          reader.find(checkpoints::ema_prefix(name), model_.parameters()[parameter.index].names);
      if (stored == nullptr) continue;
      plan.stream_into(
          parameter, stored,
          [ average, unit = parameter.unit ]() -> auto& { return *average->arrays.at(unit); });
    }
  }
  for (const std::string& name : saved) {
    warn("the checkpoint's Ema " + files::excerpt(name) +
         " is not loaded; construct it before loading");
  }
}

}  // namespace tessera
