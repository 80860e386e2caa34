// Whole tensors out of an engine and into it.

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>

#include "engine/checkpoint/buffer_state.h"
#include "engine/core.h"
#include "engine/forms.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// For the body of a call. The ranks must name the same parameter.
zero::Parameter& agree_on(EngineCore& core, const std::string& name) {
  zero::Parameter& parameter = core.shards->parameters()[core.inventory->find(name)];
  core.sequencer().meet("\"" + parameter.name + "\"");
  return parameter;
}

}  // namespace

StateDict EngineCore::whole_state(const StateDictOptions& options, const ReadPart& read) {
  const int to = options.rank0_only ? 0 : zero::kEveryRank;
  const bool mine = !options.rank0_only || ranks.rank() == 0;
  StateDict state;
  const auto insert = [&](const ModelTensor& tensor, const at::Tensor& value) {
    for (const std::string& name : tensor.names) state.insert(name, value);
  };
  const std::vector<checkpoints::LiveBuffer> buffers = checkpoints::first_buffers(*this);
  std::vector<Form> forms;
  forms.reserve(buffers.size());
  for (const checkpoints::LiveBuffer& each : buffers) forms.push_back(Form::of(each.entry.tensor));
  forms = forms_of_rank_0(sequencer(), std::move(forms));
  sequencer().lockstep(options.rank0_only ? "the weights for rank 0" : "the weights for all", [&] {
    for (const zero::Parameter& parameter : shards->parameters()) {
      const at::Tensor flat = shards->collect(
          parameter, to, at::kCPU, [&](zero::Range part) { return read(*parameter.unit, part); });
      if (mine) insert(inventory->parameters()[parameter.index], parameter.shape(flat));
    }
    for (size_t i = 0; i < forms.size(); ++i) {
      const ModelTensor& buffer = buffers[i].entry;
      at::Tensor own = buffer.tensor.detach();
      if (Form::of(own) != forms[i]) own = at::empty(forms[i].sizes, forms[i].dtype);
      const bool narrow = own.scalar_type() == at::kHalf || own.scalar_type() == at::kBFloat16;
      const at::Tensor value =
          own.to(at::kCPU, narrow ? at::kFloat : own.scalar_type(), false, /*copy=*/true);
      if (!options.rank0_only && value.layout() == at::kStrided) ranks.broadcast(value, 0);
      if (mine) insert(buffer, value);
    }
  });
  return state;
}

StateDict Engine::state_dict(const StateDictOptions& options) {
  StateDict state;
  core().call_on_model("state_dict", [&] {
    state = core().whole_state(options, [](zero::Unit& unit, zero::Range part) {
      return unit.read_values(part, at::kCPU);
    });
  });
  return state;
}

at::Tensor Engine::get_parameter(const std::string& name) {
  EngineCore& engine = core();
  at::Tensor value;
  engine.call_on_shards("get_parameter", [&] {
    const zero::Parameter& parameter = agree_on(engine, name);
    engine.replicas->require_same({&parameter.index, 1});
    engine.sequencer().lockstep("its value", [&] {
      value = parameter.shape(engine.shards->collect_values(parameter, zero::kEveryRank, at::kCPU));
    });
  });
  return value;
}

void Engine::set_parameter(const std::string& name, const at::Tensor& value) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::set_parameter");
  engine.call_on_shards("set_parameter", [&] {
    zero::Parameter& parameter = agree_on(engine, name);
    at::Tensor flat;
    if (rank() == 0) {
      if (!value.defined() || value.sizes() != at::IntArrayRef(parameter.sizes)) {
        throw UsageError(c10::str("Engine::set_parameter: \"", name, "\" needs a value of shape ",
                                  at::IntArrayRef(parameter.sizes), " on rank 0, and got ",
                                  value.defined() ? c10::str(value.sizes()) : "none"));
      }
      flat = parameter.flatten(value).to(at::kCPU, at::kFloat, false, /*copy=*/true);
    }
    engine.sequencer().lockstep("its value", [&] {
      engine.shards->assign(parameter, flat);
      engine.store->finish();
    });
    parameter.tensor.unsafeGetTensorImpl()->bump_version();
  });
}

at::Tensor Engine::get_gradient(const std::string& name) {
  EngineCore& engine = core();
  engine.require_between_calls("Engine::get_gradient");
  at::Tensor gradient;
  engine.call_on_shards("get_gradient", [&] {
    const zero::Parameter& parameter = agree_on(engine, name);
    const std::vector<bool> used =
        engine.reducer->complete(engine.sequencer().meet("its use", engine.reducer->ballot()));
    if (!used[parameter.index]) return;
    const double scale = engine.window->mean_factor().value_or(0) / loss_scale();
    engine.sequencer().lockstep("its gradient", [&] {
      const auto read = [&](zero::Range part) {
        return zero::read_floats(parameter.unit->gradients(), part, at::kCPU).mul_(scale);
      };
      gradient =
          parameter.shape(engine.shards->collect(parameter, zero::kEveryRank, at::kCPU, read));
    });
  });
  return gradient;
}

StateDict Engine::get_optimizer_state(const std::string& name) {
  EngineCore& engine = core();
  StateDict state;
  engine.call_on_shards("get_optimizer_state", [&] {
    state = engine.optimizers->read_state(agree_on(engine, name).index);
  });
  return state;
}

void Engine::with_gathered(const std::vector<std::string>& patterns,
                           const std::function<void()>& fn) {
  EngineCore& engine = core();
  engine.call_on_shards("with_gathered", [&] {
    const std::vector<size_t> chosen = engine.select("Engine::with_gathered", patterns);
    std::vector<zero::Unit*> units;
    std::map<zero::Unit*, at::Tensor> pinned;
    const auto unpin = c10::make_scope_exit([&] {
      for (zero::Unit* unit : units) engine.gatherer->unpin(*unit);
    });
    engine.sequencer().lockstep("the gathering of " + c10::Join(", ", patterns), [&] {
      for (const size_t index : chosen) {
        zero::Unit* unit = engine.shards->parameters()[index].unit;
        if (!unit->plan().shards_weights || pinned.contains(unit)) continue;
        pinned.emplace(unit, engine.gatherer->pin(*unit));
        units.push_back(unit);
      }
    });
    engine.replicas->watch(pinned, chosen, [&] {
      fn();
      engine.adopt_moved();
      engine.sequencer().lockstep("rank 0's edits", [&] {
        for (const size_t index : chosen) {
          const zero::Parameter& parameter = engine.shards->parameters()[index];
          // Not through the parameter itself, whose version must stay as autograd saw it.
          engine.ranks.broadcast(parameter.flatten(parameter.tensor.variable_data()), 0);
        }
      });
    });
  });
  if (!engine.sequencer().in_call()) engine.gatherer->trim();
}

std::ostream& operator<<(std::ostream& out, const std::vector<ParameterInfo>& table) {
  size_t width = 0;
  for (const ParameterInfo& row : table) width = std::max(width, row.name.size());
  std::ostringstream text;
  const auto line = [&](const std::string& name, const auto&... cells) {
    constexpr int kCellWidth = 12;
    text << std::left << std::setw(static_cast<int>(std::max<size_t>(width, kCellWidth))) << name;
    ((text << std::right << std::setw(kCellWidth) << cells), ...);
    text << '\n';
  };
  line("parameter", "optimizer", "group", "rate", "decay", "trains");
  for (const ParameterInfo& row : table) {
    if (!row.optimizer) {
      line(row.name, "-", "-", "-", "-", "no");
      continue;
    }
    line(row.name, row.optimizer->empty() ? "main" : *row.optimizer, row.group, row.lr,
         row.weight_decay ? c10::str(*row.weight_decay) : "?", row.frozen ? "frozen" : "yes");
  }
  return out << text.str();
}

}  // namespace tessera
