#pragma once

#include <ATen/core/stack.h>

#include <functional>
#include <string>
#include <vector>

#include "integrations/exported/operand.h"

namespace tessera::exported {

using torch::jit::Stack;

/// A node of a graph, ready to run.
struct Instruction {
  /// Replaces the operands, which are the whole stack, by the results.
  using Call = std::function<void(Frame&, Stack&)>;

  std::vector<Operand> operands = {};
  Call call = {};
  std::vector<Argument> results = {};
  std::string place = {};  ///< For errors.
  std::vector<ValueId> last_uses = {};
  std::vector<ValueId> unused_results = {};
};

/// A graph, ready to run. It calls each operator through the dispatcher, which brings autograd,
/// autocast and the gathering of stage 3.
class Block {
 public:
  /// There is an instruction for each node.
  Block(const Graph& graph, std::vector<Instruction> instructions);

  /// Replaces the inputs, which are the whole stack, by the outputs. It lets go of each value after
  /// its last use.
  void run(Frame& frame, Stack& stack) const;
  /// The places of the inputs that it never reads.
  const std::vector<size_t>& unused_inputs() const { return unused_inputs_; }

 private:
  std::vector<Argument> inputs_;
  std::vector<Instruction> instructions_;
  std::vector<Operand> outputs_;
  std::vector<ValueId> kept_;  ///< Until the end.
  std::vector<size_t> unused_inputs_;
};

}  // namespace tessera::exported
