#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/core/Storage.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

// Recorded operators, and how they are run later. Recipes describe whole storages, so a write
// through any view is seen by all the others. A step never changes once a recipe refers to it.
namespace tessera::deferred {

/// How a tensor reads its storage.
struct View {
  static View of(const at::Tensor& tensor);
  at::Tensor on(c10::Storage storage) const;
  /// The size of the smallest storage that holds it.
  size_t nbytes() const;
  bool operator==(const View&) const = default;

  c10::ScalarType dtype = c10::ScalarType::Undefined;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;
  bool conjugate = false;
  bool negative = false;
};

struct RecordedOp;

/// The contents of one storage at one moment: an output of a step, what a source returns or,
/// without either, zeros.
struct Recipe {
  size_t nbytes = 0;
  std::shared_ptr<RecordedOp> step = {};
  /// Counts the step's inputs as it leaves them, then its results.
  size_t output = 0;
  std::shared_ptr<const std::function<at::Tensor()>> source = {};
};

struct RecordedOp {
  struct Input {
    Recipe recipe;
    bool written = false;
  };
  /// A tensor argument: a view of one of the inputs, or else a constant.
  struct Operand {
    std::optional<size_t> input = {};
    View view = {};
    at::Tensor constant = {};
  };

  explicit RecordedOp(c10::OperatorHandle handle) : op(std::move(handle)) {}
  RecordedOp(const RecordedOp&) = delete;
  RecordedOp& operator=(const RecordedOp&) = delete;
  ~RecordedOp();

  /// Runs on `storages`, one for each input, and returns the operator's stack of return values. On
  /// the Meta device, that computes their shapes alone.
  torch::jit::Stack run(const std::vector<c10::Storage>& storages, c10::Device device) const;
  /// The tensors among `returns` that are no arguments.
  std::vector<at::Tensor> new_tensors(const torch::jit::Stack& returns) const;

  c10::OperatorHandle op;
  torch::jit::Stack arguments;    ///< With each tensor undefined.
  std::vector<Operand> operands;  ///< What belongs in their places, in order.
  std::vector<Input> inputs;
  std::vector<View> results;  ///< The layout promised for each new tensor.
  uint64_t seed = 0;
  size_t depth = 0;  ///< The length of the longest chain of steps behind it.
};

/// A new CPU storage with the contents that `recipe` describes.
c10::Storage evaluate(const Recipe& recipe);

c10::Storage allocate(size_t nbytes, c10::Device device);

/// `value` with `change` applied to each tensor in it, undefined ones and those in lists included.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

/// Where an operator takes its generator, if it is a random one that does.
std::optional<size_t> generator_argument(const c10::FunctionSchema& schema);

}  // namespace tessera::deferred
