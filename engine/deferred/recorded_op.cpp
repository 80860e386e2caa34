#include "engine/deferred/recorded_op.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <map>
#include <unordered_set>
#include <utility>

namespace tessera::deferred {
namespace {

// Every step that `last` needs, each after those that it reads. Depth first and longest history
// first, so that few values wait at once. Not recursive: a loop over rows makes a very long chain.
std::vector<const RecordedOp*> steps_behind(const RecordedOp& last) {
  std::vector<const RecordedOp*> order;
  std::unordered_set<const RecordedOp*> done;
  for (std::vector<const RecordedOp*> path{&last}; !path.empty();) {
    const RecordedOp* deepest = nullptr;
    for (const auto& input : path.back()->inputs) {
      const RecordedOp* earlier = input.recipe.step.get();
      if (earlier == nullptr || done.contains(earlier)) continue;
      if (deepest == nullptr || earlier->depth > deepest->depth) deepest = earlier;
    }
    if (deepest != nullptr) {
      path.push_back(deepest);
    } else {
      done.insert(order.emplace_back(path.back()));
      path.pop_back();
    }
  }
  return order;
}

// A storage that holds `result` as promised. The CPU and Meta kernels may differ in layout.
c10::Storage conform(const at::Tensor& result, const View& promised) {
  const c10::Storage& storage = result.storage();
  if (storage.unique() && storage.nbytes() == promised.nbytes() && View::of(result) == promised) {
    return storage;
  }
  return promised.on(allocate(promised.nbytes(), at::kCPU)).copy_(result).storage();
}

// The outputs of steps, each kept until its last reader has taken it.
class Values {
 public:
  void expect_reader(const Recipe& recipe) { ++values_[key(recipe)].readers; }

  c10::Storage take(const Recipe& recipe, bool to_write) {
    const auto nbytes = static_cast<int64_t>(recipe.nbytes);
    if (recipe.source) return (*recipe.source)().storage();
    if (!recipe.step) return at::zeros({nbytes}, at::kByte).storage();
    Value& value = values_.at(key(recipe));
    c10::Storage storage = --value.readers == 0 ? std::move(value.storage) : value.storage;
    if (!to_write || storage.unique()) return storage;
    const View bytes{.dtype = at::kByte, .sizes = {nbytes}, .strides = {1}};
    return bytes.on(storage).clone().storage();
  }

  void run(const RecordedOp& step) {
    std::vector<c10::Storage> outputs;
    outputs.reserve(step.inputs.size());
    for (const auto& input : step.inputs) outputs.push_back(take(input.recipe, input.written));
    const std::vector<at::Tensor> made = step.new_tensors(step.run(outputs, at::kCPU));
    for (size_t i = 0; i < made.size(); ++i) outputs.push_back(conform(made[i], step.results[i]));
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto wanted = values_.find({&step, i});
      if (wanted != values_.end()) wanted->second.storage = std::move(outputs[i]);
    }
  }

 private:
  using Key = std::pair<const RecordedOp*, size_t>;
  struct Value {
    c10::Storage storage;
    int readers = 0;
  };

  static Key key(const Recipe& recipe) { return {recipe.step.get(), recipe.output}; }

  std::map<Key, Value> values_;
};

// A wrapped number is a C++ scalar, which any device takes and which must not decide the dtype.
at::Tensor constant_on(const at::Tensor& constant, c10::Device device) {
  if (!constant.defined() || constant.unsafeGetTensorImpl()->is_wrapped_number()) return constant;
  return constant.to(device);
}

}  // namespace

View View::of(const at::Tensor& tensor) {
  return {.dtype = tensor.scalar_type(),
          .sizes = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .offset = tensor.storage_offset(),
          .conjugate = tensor.is_conj(),
          .negative = tensor.is_neg()};
}

at::Tensor View::on(c10::Storage storage) const {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  tensor._set_conj(conjugate);
  tensor._set_neg(negative);
  return tensor;
}

size_t View::nbytes() const {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset);
}

// Takes a long chain apart link by link, where nested destructors would overflow the stack.
RecordedOp::~RecordedOp() {
  std::vector<Input> pending = std::move(inputs);
  while (!pending.empty()) {
    const std::shared_ptr<RecordedOp> step = std::move(pending.back().recipe.step);
    pending.pop_back();
    if (step.use_count() != 1) continue;
    for (Input& input : step->inputs) pending.push_back(std::move(input));
  }
}

torch::jit::Stack RecordedOp::run(const std::vector<c10::Storage>& storages,
                                  c10::Device device) const {
  auto operand = operands.begin();
  const auto next_operand = [&](const at::Tensor& /*placeholder*/) {
    const Operand& next = *operand++;
    return next.input ? next.view.on(storages[*next.input]) : constant_on(next.constant, device);
  };
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments)
    stack.push_back(map_tensors(argument, next_operand));

  if (const auto index = op.schema().argumentIndexWithName("device")) stack[*index] = device;
  if (const auto index = generator_argument(op.schema()); index && device.is_cpu()) {
    stack[*index] = at::detail::createCPUGenerator(seed);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.callBoxed(stack);
  return stack;
}

std::vector<at::Tensor> RecordedOp::new_tensors(const torch::jit::Stack& returns) const {
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < returns.size(); ++i) {
    if (op.schema().returns()[i].alias_info() != nullptr) continue;
    map_tensors(returns[i], [&](const at::Tensor& tensor) {
      if (tensor.defined()) tensors.push_back(tensor);
      return tensor;
    });
  }
  return tensors;
}

c10::Storage evaluate(const Recipe& recipe) {
  Values values;
  values.expect_reader(recipe);
  if (recipe.step) {
    const std::vector<const RecordedOp*> order = steps_behind(*recipe.step);
    for (const RecordedOp* step : order) {
      for (const auto& input : step->inputs) values.expect_reader(input.recipe);
    }
    for (const RecordedOp* step : order) values.run(*step);
  }
  return values.take(recipe, /*to_write=*/true);
}

c10::Storage allocate(size_t nbytes, c10::Device device) {
  return at::empty({static_cast<int64_t>(nbytes)}, at::dtype(at::kByte).device(device)).storage();
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

std::optional<size_t> generator_argument(const c10::FunctionSchema& schema) {
  return schema.argumentIndexWithName("generator");
}

}  // namespace tessera::deferred
