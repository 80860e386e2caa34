#include "tests/support/simulated_operators.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/support/simulated_memory.h"
#include "tests/support/simulated_streams.h"

namespace tessera::testing::simulated {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// A CPU tensor over the memory of `tensor`, on either device, that does not keep it alive.
at::Tensor host_view(const at::Tensor& tensor) {
  const auto options = at::TensorOptions(tensor.dtype());
  if (tensor.numel() == 0) return at::empty_strided(tensor.sizes(), tensor.strides(), options);
  void* data = const_cast<void*>(tensor.const_data_ptr());
  if (!tensor.is_cpu()) {
    data = host_address(data, at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                               tensor.itemsize()));
  }
  at::Tensor view = at::from_blob(data, tensor.sizes(), tensor.strides(), options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void enqueue_copy(const at::Tensor& device_tensor, at::Tensor host_source) {
  enqueue(current_stream(), [target = host_view(device_tensor), source = std::move(host_source)] {
    target.copy_(source);
  });
}

template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) {
    mapped.push_back(map_tensors(element, function));
  }
  return mapped;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// One call of an operator, with its arguments translated for the CPU's kernel.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) : op_(op) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& formal = op.schema().arguments()[i];
      const auto translate = [&](const at::Tensor& tensor) {
        return tensor.device() == kDevice ? view_of(tensor, formal) : snapshot(tensor, formal);
      };
      stack_.push_back(arguments[i].isDevice() ? c10::IValue(c10::Device(c10::kCPU))
                                               : map_tensors(arguments[i], translate));
    }
  }

  // Whether its only effect is to write tensors whose shapes are settled. Random operators draw
  // from the CPU's generator, and must do so in program order.
  bool can_wait() const {
    const auto& returns = op_.schema().returns();
    const auto awaits_shape = [](const Operand& x) { return x.written && x.host.numel() == 0; };
    return op_.schema().is_mutable() && std::all_of(returns.begin(), returns.end(), is_written) &&
           std::none_of(operands_.begin(), operands_.end(), awaits_shape) &&
           !op_.hasTag(at::Tag::nondeterministic_seeded);
  }

  void queue() {
    std::vector<std::pair<at::Tensor, at::DimVector>> outputs;
    for (const Operand& x : operands_) {
      if (x.written) outputs.emplace_back(x.host, x.host.sizes());
    }
    enqueue(current_stream(), [op = op_, stack = std::move(stack_), outputs]() mutable {
      op.redispatchBoxed(kCpuKeys, &stack);
      for (const auto& [output, sizes] : outputs) {
        TORCH_CHECK(output.sizes().equals(sizes), "simulated device: ", op.operator_name(),
                    " was queued with an output of the wrong shape");
      }
    });
  }

  torch::jit::Stack run() {
    run_now(current_stream(), [this] { op_.redispatchBoxed(kCpuKeys, &stack_); });
    for (const Operand& x : operands_) {
      if (!x.written || x.host.sizes() == x.device.sizes()) continue;
      x.device.resize_(x.host.sizes());
      enqueue_copy(x.device, x.host.clone());
    }
    return std::move(stack_);
  }

 private:
  struct Operand {
    at::Tensor device;
    at::Tensor host;
    bool written = false;
  };

  // Kernels ask whether two arguments are the same tensor, so each gets one view.
  at::Tensor view_of(const at::Tensor& tensor, const c10::Argument& formal) {
    auto found = std::find_if(operands_.begin(), operands_.end(),
                              [&](const Operand& x) { return x.device.is_same(tensor); });
    if (found == operands_.end()) found = operands_.insert(found, {tensor, host_view(tensor)});
    found->written |= is_written(formal);
    return found->host;
  }

  // Like CUDA, takes scalars and lists of indices from the host, and reads them at once.
  at::Tensor snapshot(const at::Tensor& tensor, const c10::Argument& formal) const {
    const bool indices = formal.name() == "indices" && formal.type()->cast<c10::ListType>();
    TORCH_CHECK(tensor.is_cpu() && (tensor.dim() == 0 || indices) && !is_written(formal),
                "Expected all tensors to be on the same device, but ", op_.operator_name(),
                " got `", formal.name(), "` on ", tensor.device(), " and others on ", kDevice);
    at::Tensor copy = host_view(tensor).clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }

  c10::OperatorHandle op_;
  torch::jit::Stack stack_;
  std::vector<Operand> operands_;
};

at::Tensor upload(const at::Tensor& result) {
  at::Tensor uploaded = at::empty_like(result, result.options().device(kDevice));
  enqueue_copy(uploaded, result);
  return uploaded;
}

// The argument that an in-place or out= operator hands back as `result`.
const c10::IValue& aliased_argument(const c10::FunctionSchema& schema, const c10::Argument& result,
                                    c10::ArrayRef<c10::IValue> arguments) {
  const auto& formals = schema.arguments();
  const auto found = std::find_if(formals.begin(), formals.end(), [&](const c10::Argument& formal) {
    return is_written(formal) && *formal.alias_info() == *result.alias_info();
  });
  return arguments.at(found - formals.begin());
}

// The CPU's kernels for views and set_ touch no data, so they serve any device.
bool changes_metadata_only(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return op.hasTag(at::Tag::inplace_view) || op.schema().name() == "aten::is_set_to" ||
         (!returns.empty() && returns[0].alias_info() != nullptr && !is_written(returns[0]));
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (changes_metadata_only(op)) return op.redispatchBoxed(kCpuKeys, stack);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  HostCall call(op, arguments);
  torch::jit::Stack results;
  if (call.can_wait()) {
    call.queue();
  } else {
    results = call.run();
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    const c10::Argument& result = schema.returns()[i];
    stack->push_back(is_written(result) ? aliased_argument(schema, result, arguments)
                                        : map_tensors(results[i], upload));
  }
}

at::Tensor& device_copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()), "copy_: a source of shape ",
              source.sizes(), " does not fit a target of shape ", target.sizes());
  const at::Tensor view = host_view(source);
  enqueue_copy(target, source.is_cpu() && !non_blocking ? view.clone() : view);
  const auto held = lock();
  if (source.is_cpu()) counters().bytes_to_device += static_cast<int64_t>(target.nbytes());
  if (target.is_cpu()) counters().bytes_to_host += static_cast<int64_t>(target.nbytes());
  if (target.is_cpu() && !non_blocking) force(end_of(current_stream()));
  return target;
}

at::Tensor device_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                        std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator(), kDeviceKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor device_empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                                std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout> /*layout*/,
                                std::optional<at::Device> /*device*/,
                                std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator(), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& device_resize(const at::Tensor& self, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (self.sizes() != sizes && bytes > self.storage().nbytes()) {
    resize_storage(self.storage(), bytes);
  }
  return at::_ops::resize_::redispatch(kCpuKeys, self, c10::fromIntArrayRefSlow(sizes), format);
}

at::Tensor& device_clear(at::Tensor& self) { return self.set_(at::empty({0}, self.options())); }

void device_record_stream(at::Tensor& self, c10::Stream stream) {
  record_use(self.storage().data_ptr(), stream.id());
}

// LibTorch's LSTM expects this of every accelerator, and has no CPU kernel for it.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(
    const at::Tensor& input_gates, const at::Tensor& hidden_gates, const at::Tensor& cell,
    const std::optional<at::Tensor>& input_bias, const std::optional<at::Tensor>& hidden_bias) {
  at::Tensor sum = input_gates + hidden_gates;
  if (input_bias && input_bias->defined()) sum = sum + *input_bias + *hidden_bias;
  const auto gates = sum.chunk(4, 1);
  const at::Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, sum};
}

bool accepts_data_of(const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; }

// Never destroyed: the dispatcher may go first at exit.
torch::Library& library_for(const char* space, c10::DispatchKey key) {
  static auto* const libraries = new std::vector<std::unique_ptr<torch::Library>>;
  return *libraries->emplace_back(
      std::make_unique<torch::Library>(torch::Library::IMPL, space, key, __FILE__, __LINE__));
}

}  // namespace

void register_operators() {
  const auto on_host = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  library_for("_", c10::DispatchKey::PrivateUse1).fallback(on_host());
  torch::Library& aten = library_for("aten", c10::DispatchKey::PrivateUse1);
  // The device-generic forms of these differ from the CPU's, or resize their outputs as they run.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "mse_loss", "smooth_l1_loss"}) {
    aten.impl(name, on_host());
  }
  aten.impl("empty.memory_format", TORCH_FN(device_empty));
  aten.impl("empty_strided", TORCH_FN(device_empty_strided));
  aten.impl("copy_", TORCH_FN(device_copy));
  aten.impl("resize_", TORCH_FN(device_resize));
  aten.impl("set_", TORCH_FN(device_clear));
  aten.impl("record_stream", TORCH_FN(device_record_stream));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(accepts_data_of));
  aten.impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
  library_for("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
}

}  // namespace tessera::testing::simulated
