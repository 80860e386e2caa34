#include "integrations/exported/subgraphs.h"

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>

#include <utility>

#include "engine/recompute/autocast.h"

namespace tessera::exported {
namespace {

Stack take_first(Stack& stack, int count) {
  TORCH_CHECK(std::ssize(stack) >= count, "a subgraph's node has too few inputs");
  Stack first(stack.begin(), stack.begin() + count);
  stack.erase(stack.begin(), stack.begin() + count);
  return first;
}

/// `torch.cond` gives what only the other branch uses a gradient of zeros. An optimizer with
/// momentum or decay tells that from none.
void run_branch(const Block& block, Frame& frame, Stack& stack) {
  at::Tensor zero;
  for (const size_t index : block.unused_inputs()) {
    if (index >= stack.size() || !stack[index].isTensor()) continue;
    const at::Tensor& unused = stack[index].toTensor();
    if (!unused.requires_grad() || !at::GradMode::is_enabled()) continue;
    const at::Tensor nothing = unused.unsqueeze(0).narrow(0, 0, 0).sum();
    zero = zero.defined() ? zero + nothing : nothing;
  }
  block.run(frame, stack);
  for (c10::IValue& output : stack) {
    if (!zero.defined() || !output.isTensor() || !output.toTensor().is_floating_point()) continue;
    output = output.toTensor() + zero.to(output.toTensor().scalar_type());
  }
}

}  // namespace

Instruction::Call branch_between(SharedBlock if_true, SharedBlock if_false) {
  return [blocks = std::pair(std::move(if_true), std::move(if_false))](Frame& frame, Stack& stack) {
    Stack given = take_first(stack, 2);
    const bool holds =
        given[0].isTensor() ? given[0].toTensor().is_nonzero() : is_true(to_number(given[0]));
    stack = given[1].toListRef().vec();
    given.clear();
    run_branch(holds ? *blocks.first : *blocks.second, frame, stack);
  };
}

Instruction::Call under_grad_mode(SharedBlock block) {
  return [block = std::move(block)](Frame& frame, Stack& stack) {
    const at::AutoGradMode mode(take_first(stack, 1)[0].toBool());
    block->run(frame, stack);
  };
}

Instruction::Call under_autocast(SharedBlock block, std::string exported_on) {
  return [block = std::move(block), home = std::move(exported_on)](Frame& frame, Stack& stack) {
    const Stack given = take_first(stack, 4);
    const std::string& named = given[0].toStringRef();
    const at::DeviceType device =
        (named == home ? frame.conditions->device : at::Device(named)).type();
    std::optional<at::ScalarType> dtype;
    if (given[2].toBool()) {
      dtype =
          given[1].isNone() ? at::autocast::get_autocast_dtype(device) : given[1].toScalarType();
    }
    // Export always turns the cache off, and it changes no result.
    const AutocastScope scope(device, dtype, /*cache=*/false);
    block->run(frame, stack);
  };
}

Instruction::Call recomputed(SharedBlock block, std::vector<bool> state,
                             const CheckpointOptions& options) {
  return [block = std::move(block), state = std::move(state), options](Frame& frame, Stack& stack) {
    std::vector<size_t> places;
    detail::Tensors activations;
    for (size_t i = 0; i < stack.size(); ++i) {
      if (state.at(i) || !stack[i].isTensor()) continue;
      places.push_back(i);
      activations.push_back(std::move(stack[i]).toTensor());
    }
    const auto run = [block, places, others = stack, conditions = frame.conditions,
                      count = frame.values.size()](const detail::Tensors& given) {
      Frame own{conditions, std::vector<c10::IValue>(count)};
      Stack values = others;
      for (size_t i = 0; i < given.size(); ++i) values[places[i]] = given[i];
      block->run(own, values);
      return values;
    };
    detail::checkpoint(
        options, activations, [&](const detail::Tensors& given) { stack = run(given); }, run);
  };
}

}  // namespace tessera::exported
