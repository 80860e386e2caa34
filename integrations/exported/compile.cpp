#include "integrations/exported/compile.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/version.h>

#include <algorithm>
#include <map>
#include <set>

#include "engine/files/file.h"
#include "integrations/exported/archive.h"
#include "integrations/exported/program/regions.h"
#include "tessera/error.h"

namespace tessera::exported {
namespace {

using Kind = Argument::Kind;

constexpr std::string_view kOperators = "torch.ops.";
constexpr std::string_view kSubgraphOperators = "torch.ops.higher_order.";

[[noreturn]] void refuse_target(const Node& node, const std::string& cause_and_remedy) {
  throw UsageError("it calls " + files::excerpt(node.target) + ", which " + cause_and_remedy);
}

/// From "torch.ops.aten.add.Tensor".
c10::OperatorHandle operator_of(const Node& node) {
  std::string name = node.target.substr(kOperators.size());
  const size_t first = name.find('.');
  const size_t last = name.rfind('.');
  if (first != last) {
    const std::string overload = name.substr(last + 1);
    name.erase(last).replace(first, 1, "::");
    const c10::OperatorName whole(name, overload == "default" ? "" : overload);
    if (const auto found = c10::Dispatcher::singleton().findSchema(whole)) return *found;
  }
  refuse_target(node,
                "this program has not registered; link or load the C++ library that defines "
                "it, or export the model with PyTorch " TORCH_VERSION " and its own operators");
}

/// One that takes none makes its tensor on the CPU, unless it is given a device.
bool takes_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), [](const c10::Argument& each) {
    return each.type()->kind() == c10::TypeKind::TensorType;
  });
}

std::vector<Operand> bind(const Node& node, const c10::FunctionSchema& schema) {
  std::vector<Operand> operands;
  size_t bound = 0;
  for (const c10::Argument& formal : schema.arguments()) {
    const auto given =
        std::ranges::find(node.inputs, formal.name(), &std::pair<std::string, Argument>::first);
    bound += given != node.inputs.end() ? 1 : 0;
    if (formal.name() == "pin_memory") {
      operands.emplace_back(c10::IValue(false));  // The device may be a GPU now.
    } else if (formal.name() == "device" && !takes_tensors(schema)) {
      operands.emplace_back(Argument{.kind = Kind::device}, formal.type());
    } else if (given != node.inputs.end()) {
      operands.emplace_back(given->second, formal.type());
    } else if (const std::optional<c10::IValue>& value = formal.default_value()) {
      operands.emplace_back(*value);
    } else {
      bound = SIZE_MAX;
      break;
    }
  }
  if (bound == node.inputs.size()) return operands;
  refuse_target(node, "takes other arguments here; export the model with PyTorch " TORCH_VERSION);
}

/// Such as for `x[:, 0]`. Its backward would copy the whole gradient.
bool slices_nothing_off(const c10::FunctionSchema& schema, const std::vector<Operand>& operands) {
  const auto is = [&](size_t i, int64_t value) {
    return operands[i].literal() == c10::IValue(value);
  };
  return schema.name() == "aten::slice" && schema.overload_name() == "Tensor" && is(2, 0) &&
         is(3, INT64_MAX) && is(4, 1);
}

Instruction on_numbers(const Node& node) {
  const NumberFunction function = number_function(node.target, node.inputs.size());
  if (!function) refuse_target(node, "tessera cannot run; export the model without it");
  Instruction made{.call = [function](Frame& /*frame*/, Stack& stack) {
    std::vector<Number> numbers(stack.size());
    std::ranges::transform(stack, numbers.begin(), to_number);
    stack = {to_ivalue(function(numbers))};
  }};
  for (const auto& input : node.inputs)
    made.operands.emplace_back(input.second, c10::AnyType::get());
  return made;
}

class Compiler {
 public:
  Compiler(const Program& program, std::string exported_on, const CheckpointOptions& recompute)
      : program_(program), exported_on_(std::move(exported_on)), recompute_(recompute) {
    for (const StateInput& each : program.state) {
      aliased_[each.value] = &each;
      state_.insert(each.value);
    }
  }

  Compiled run() {
    SharedBlock whole = block(program_.graph, 0);
    for (const std::optional<ValueId>& target : program_.mutated) {
      if (const StateInput* state = target ? aliased_state(*target) : nullptr)
        note_write(*state, 0);
    }
    baked_in_.custom_function = program_.custom_function;
    return {std::move(whole), std::move(baked_in_)};
  }

 private:
  bool is_statistic_of(size_t module, const StateInput& state) const {
    const std::string& kind = program_.modules[module].class_name;
    const std::string own = state.name.substr(state.name.rfind('.') + 1);
    return (kind.find("BatchNorm") != std::string::npos ||
            kind.find("InstanceNorm") != std::string::npos) &&
           (own == "running_mean" || own == "running_var" || own == "num_batches_tracked");
  }

  /// Its nodes belong to the module `outer` unless they name one.
  SharedBlock block(const Graph& graph, size_t outer) {
    std::vector<Instruction> instructions;
    for (const Node& node : graph.nodes) {
      const size_t module = node.calls.empty() ? outer : node.calls.back().module;
      if (node.target == kRecompute || node.target.starts_with(kSubgraphOperators)) {
        instructions.push_back(on_subgraphs(node, module));
      } else {
        instructions.push_back(node.target.starts_with(kOperators) ? on_operator(node, module)
                                                                   : on_numbers(node));
      }
      instructions.back().place = "in " + node.target + " of " + title(module);
    }
    return std::make_shared<const Block>(graph, std::move(instructions));
  }

  std::string title(size_t module) const {
    return module == 0 ? "the exported model" : files::excerpt(program_.modules[module].path);
  }

  Instruction on_operator(const Node& node, size_t module) {
    note_dtypes(node);
    // It would insist on the device and the dtypes of the export, even under autocast.
    if (node.target == "torch.ops.aten._assert_tensor_metadata.default") {
      return {.call = [](Frame& /*frame*/, Stack& /*stack*/) {}};
    }
    const c10::OperatorHandle op = operator_of(node);
    Instruction made{.operands = bind(node, op.schema()),
                     .call = [op](Frame& /*frame*/, Stack& stack) { op.callBoxed(stack); }};
    const auto returns_self = [](Frame& /*frame*/, Stack& stack) { stack.resize(1); };
    if (slices_nothing_off(op.schema(), made.operands)) {
      made.call = [](Frame& /*frame*/, Stack& stack) { stack = {stack[0].toTensor().alias()}; };
    }
    if (const std::optional<size_t> norm = follow_aliases(node, op.schema(), module)) {
      made.call = [norm, returns_self, call = made.call](Frame& frame, Stack& stack) {
        frame.conditions->training[*norm] ? call(frame, stack) : returns_self(frame, stack);
      };
    }
    follow_mode(op, module, made);
    return made;
  }

  void note_dtypes(const Node& node) {
    for (const auto& [name, argument] : node.inputs) {
      if (argument.kind != Kind::dtype) continue;
      baked_in_.dtypes.insert(dtype_numbered(std::get<int64_t>(argument.number)));
    }
  }

  void follow_mode(const c10::OperatorHandle& op, size_t module, Instruction& made) {
    const std::string& name = op.schema().name();
    const std::optional<ModeArgument> mode =
        mode_argument(op.schema(), [&](size_t i) { return made.operands[i].literal(); });
    if (mode) baked_in_.note(*mode, {module, "runs " + name});
    if (mode && mode->trains) {
      made.call = [mode = *mode, module, call = made.call](Frame& frame, Stack& stack) {
        if (!frame.conditions->training[module]) stack[mode.index] = mode.in_evaluation;
        call(frame, stack);
      };
    }
    if (op.hasTag(at::Tag::nondeterministic_seeded) && !takes_mode(op.schema())) {
      baked_in_.cannot_evaluate.push_back({module, "draws random numbers with " + name});
    }
  }

  const StateInput* aliased_state(ValueId value) const {
    const auto found = aliased_.find(value);
    return found != aliased_.end() ? found->second : nullptr;
  }

  /// Notes the node's views of the model's tensors, and its writes to them. Returns the norm if it
  /// writes a running statistic.
  std::optional<size_t> follow_aliases(const Node& node, const c10::FunctionSchema& schema,
                                       size_t module) {
    std::optional<size_t> norm;
    for (const auto& [name, argument] : node.inputs) {
      const int index = schema.argumentIndexWithName(name).value();
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      if (alias == nullptr) continue;
      argument.for_each_value([&](ValueId value) {
        const StateInput* state = aliased_state(value);
        if (state == nullptr) return;
        for (const Argument& output : node.outputs) {
          if (index == 0) output.for_each_value([&](ValueId view) { aliased_[view] = state; });
        }
        // `max_norm` works in both modes, and a second time changes nothing.
        if (!alias->isWrite() || schema.name() == "aten::embedding_renorm_") return;
        const std::optional<size_t> its = note_write(*state, module);
        if (index == 0 && schema.returns().size() == 1) norm = its;
      });
    }
    return norm;
  }

  std::optional<size_t> note_write(const StateInput& state, size_t module) {
    if (is_statistic_of(module, state)) return module;
    const std::string what = "changes " + files::excerpt(state.name);
    baked_in_.cannot_evaluate.push_back({module, what});
    if (!is_recomputed_) return {};
    throw UsageError(title(module) + " " + what + ", which recomputation would do twice; leave " +
                     "that module out of ExportedOptions::recompute");
  }

  Instruction on_subgraphs(const Node& node, size_t module) {
    Instruction made;
    std::vector<const Graph*> graphs;
    std::vector<Argument> passed;  // What follows the graphs.
    for (const auto& [name, argument] : node.inputs) {
      if (argument.graph) {
        graphs.push_back(argument.graph.get());
        continue;
      }
      made.operands.emplace_back(argument, c10::AnyType::get());
      if (!graphs.empty()) passed.push_back(argument);
    }
    const auto is = [&](std::string_view name, size_t count) {
      return graphs.size() == count && node.target.ends_with(name);
    };
    if (is(".cond", 2) && passed.size() == 1) {
      made.call = branch_between(subgraph(*graphs[0], passed[0].items, node, module),
                                 subgraph(*graphs[1], passed[0].items, node, module));
    } else if (is(".wrap_with_set_grad_enabled", 1)) {
      made.call = under_grad_mode(subgraph(*graphs[0], passed, node, module));
    } else if (is(".wrap_with_autocast", 1)) {
      made.call = under_autocast(subgraph(*graphs[0], passed, node, module), exported_on_);
    } else if (is(kRecompute, 1)) {
      std::vector<bool> state;
      state.reserve(passed.size());
      for (const Argument& each : passed) state.push_back(state_.contains(each.value));
      is_recomputed_ = true;
      made.call = recomputed(block(*graphs[0], module), std::move(state), recompute_);
      is_recomputed_ = false;
    } else {
      refuse_target(node,
                    "tessera cannot run; of the operators with a subgraph it runs torch.cond, "
                    "and those for grad mode and autocast");
    }
    return made;
  }

  SharedBlock subgraph(const Graph& graph, const std::vector<Argument>& passed, const Node& node,
                       size_t module) {
    const auto pass = [&](const std::vector<Argument>& from, const std::vector<Argument>& to) {
      for (size_t i = 0; i < std::min(from.size(), to.size()); ++i) {
        if (from[i].kind != Kind::value || to[i].kind != Kind::value) continue;
        if (const StateInput* state = aliased_state(from[i].value)) aliased_[to[i].value] = state;
        if (state_.contains(from[i].value)) state_.insert(to[i].value);
      }
    };
    pass(passed, graph.inputs);
    SharedBlock made = block(graph, module);
    pass(graph.outputs, node.outputs);
    return made;
  }

  const Program& program_;
  std::string exported_on_;
  CheckpointOptions recompute_;
  BakedIn baked_in_;
  std::set<ValueId> state_;                       ///< The model's own tensors.
  std::map<ValueId, const StateInput*> aliased_;  ///< Those, and what may be a view of one.
  bool is_recomputed_ = false;
};

}  // namespace

Compiled compile(const Program& program, const std::string& exported_on,
                 const CheckpointOptions& recompute) {
  return Compiler(program, exported_on, recompute).run();
}

}  // namespace tessera::exported
