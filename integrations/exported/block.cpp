#include "integrations/exported/block.h"

#include <ATen/core/jit_type.h>

#include <set>

namespace tessera::exported {
namespace {

void assign(const Argument& target, c10::IValue value, Frame& frame) {
  if (target.kind == Argument::Kind::value) {
    frame.values[target.value] = std::move(value);
    return;
  }
  if (target.kind != Argument::Kind::list) return;
  const c10::ArrayRef<c10::IValue> items = value.toListRef();
  TORCH_CHECK(items.size() == target.items.size(), "a list has ", items.size(),
              " tensors, where it had ", target.items.size(), " when the model was exported");
  for (size_t i = 0; i < items.size(); ++i) assign(target.items[i], items[i], frame);
}

/// Empties the stack.
void assign_all(const std::vector<Argument>& targets, Stack& stack, Frame& frame) {
  // An operator that returns nothing may have one result in the file, which is None.
  const bool is_void =
      stack.empty() && targets.size() == 1 && targets[0].kind == Argument::Kind::none;
  TORCH_CHECK(is_void || stack.size() == targets.size(), "there are ", stack.size(),
              " values, where the exported model expects ", targets.size());
  for (size_t i = 0; i < stack.size(); ++i) assign(targets[i], std::move(stack[i]), frame);
  stack.clear();
}

void release(const std::vector<ValueId>& values, Frame& frame) {
  for (const ValueId value : values) frame.values[value] = c10::IValue();
}

}  // namespace

Block::Block(const Graph& graph, std::vector<Instruction> instructions)
    : inputs_(graph.inputs), instructions_(std::move(instructions)) {
  std::set<ValueId> used_later;
  const auto add_if_new = [&](const Argument& argument, std::vector<ValueId>& list) {
    argument.for_each_value([&](ValueId value) {
      if (used_later.insert(value).second) list.push_back(value);
    });
  };
  for (const Argument& output : graph.outputs) {
    outputs_.emplace_back(output, c10::AnyType::get());
    add_if_new(output, kept_);
  }
  for (size_t i = instructions_.size(); i-- > 0;) {
    Instruction& instruction = instructions_[i];
    instruction.results = graph.nodes[i].outputs;
    for (const Argument& each : instruction.results) add_if_new(each, instruction.unused_results);
    for (const auto& each : graph.nodes[i].inputs) add_if_new(each.second, instruction.last_uses);
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!used_later.contains(inputs_[i].value)) unused_inputs_.push_back(i);
    add_if_new(inputs_[i], kept_);
  }
}

void Block::run(Frame& frame, Stack& stack) const {
  assign_all(inputs_, stack, frame);
  for (const Instruction& each : instructions_) {
    try {
      for (const Operand& operand : each.operands) stack.push_back(operand.get(frame));
      release(each.last_uses, frame);
      each.call(frame, stack);
      assign_all(each.results, stack, frame);
      release(each.unused_results, frame);
    } catch (c10::Error& error) {
      error.add_context(each.place);
      throw;
    }
  }
  for (const Operand& output : outputs_) stack.push_back(output.get(frame));
  release(kept_, frame);
}

}  // namespace tessera::exported
