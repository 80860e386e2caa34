#include "integrations/exported/torchscript.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <span>
#include <unordered_map>

#include "engine/files/file.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::exported {
namespace {

namespace jit = torch::jit;

void for_each_node(jit::Block* block, const std::function<void(jit::Node&)>& visit) {
  for (jit::Node* node : block->nodes()) {
    visit(*node);
    for (jit::Block* inner : node->blocks()) for_each_node(inner, visit);
  }
}

std::optional<std::string> side_effect_of(const jit::Node& node,
                                          const c10::FunctionSchema& schema) {
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  if (op && op->hasTag(at::Tag::nondeterministic_seeded) && !takes_mode(schema)) {
    return "draws random numbers with " + schema.name();
  }
  if (!schema.is_mutable() || node.inputs().empty()) return {};
  const jit::Node& source = *node.inputs()[0]->node();
  if (source.kind() != c10::prim::GetAttr || schema.name() == "aten::embedding_renorm_") return {};
  return "changes " + files::excerpt(source.s(c10::attr::name));
}

/// A scripted method reads `training`, or leaves that to the functions that it calls. A traced one
/// has operators with constants in its place.
void note_what_a_trace_bakes_in(jit::Graph& graph, size_t module, BakedIn& baked_in) {
  bool reads_mode = false;
  for_each_node(graph.block(), [&](jit::Node& node) {
    reads_mode |= node.kind() == c10::prim::GetAttr && node.s(c10::attr::name) == "training";
  });
  for_each_node(graph.block(), [&](jit::Node& node) {
    const c10::FunctionSchema* schema = node.maybeSchema();
    if (schema == nullptr || schema->arguments().size() != node.inputs().size()) return;
    const Literal literal = [&](size_t i) { return jit::toIValue(node.input(i)); };
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const std::optional<c10::IValue> value = literal(i);
      if (schema->arguments()[i].name() != "dtype" || !value || !value->isInt()) continue;
      baked_in.dtypes.insert(value->toScalarType());
    }
    if (reads_mode) return;
    if (const std::optional<std::string> effect = side_effect_of(node, *schema)) {
      baked_in.cannot_evaluate.push_back({module, *effect});
    }
    const std::optional<ModeArgument> mode = mode_argument(*schema, literal);
    if (!mode) return;
    baked_in.note(*mode, {module, "runs " + schema->name()});
    if (!mode->trains) return;
    baked_in.cannot_evaluate.push_back({module, "was traced with " + schema->name() + " training"});
  });
}

/// Takes tensors from `inputs` for one argument.
std::optional<c10::IValue> fill(const c10::TypePtr& type, std::span<const at::Tensor>& inputs) {
  if (const auto tuple = type->cast<c10::TupleType>()) {
    std::vector<c10::IValue> items;
    for (const c10::TypePtr& each : tuple->elements()) {
      const std::optional<c10::IValue> item = fill(each, inputs);
      if (!item) return {};
      items.push_back(*item);
    }
    return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
  }
  if (type->isSubtypeOf(*c10::ListType::ofTensors())) {
    const std::span<const at::Tensor> rest = std::exchange(inputs, {});
    return std::vector(rest.begin(), rest.end());
  }
  if (inputs.empty() || !type->isSubtypeOf(*c10::OptionalType::ofTensor())) return {};
  const at::Tensor& next = std::exchange(inputs, inputs.subspan(1)).front();
  return next.defined() ? c10::IValue(next) : c10::IValue();
}

void flatten(const c10::IValue& value, std::vector<at::Tensor>& outputs) {
  if (value.isTuple()) {
    for (const c10::IValue& each : value.toTupleRef().elements()) flatten(each, outputs);
  } else if (value.isList()) {
    for (const c10::IValue& each : value.toListRef()) flatten(each, outputs);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) flatten(entry.value(), outputs);
  } else {
    outputs.push_back(as_output(value));
  }
}

class ScriptForward final : public Forward {
 public:
  ScriptForward(const jit::Module& root, PythonModel& model, bool is_first) : root_(root) {
    if (!root.find_method("forward")) throw UsageError("it has no forward; save a module that has");
    for (const auto& [path, module] : root.named_modules()) {
      if (is_first) model.add_module(path, module.type()->name().value().name());
      for (const jit::Method& method : module.get_methods()) {
        note_what_a_trace_bakes_in(*method.graph(), modules_.size(), baked_in_);
      }
      paths_.push_back(path);
      modules_.push_back(module);
    }
    std::unordered_map<const c10::TensorImpl*, at::Tensor> own;
    for (size_t i = 0; i < modules_.size(); ++i) add_tensors(i, model, is_first, own);
    // Also where a module keeps its weights a second time, as an LSTM does.
    change_attributes([&](const at::Tensor& tensor) {
      const auto found = own.find(tensor.unsafeGetTensorImpl());
      return found != own.end() ? found->second : tensor;
    });
  }

  const BakedIn& baked_in() const override { return baked_in_; }
  std::vector<std::string> module_paths() const override { return paths_; }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                              const std::shared_ptr<const Conditions>& conditions) override {
    if (device_ != conditions->device) prepare_for(conditions->device);
    for (size_t i = 0; i < modules_.size(); ++i) {
      if (!modules_[i].hasattr("training")) continue;
      modules_[i].setattr("training", static_cast<bool>(conditions->training[i]));
    }
    jit::Stack stack = arguments(inputs);
    jit::InterpreterState(*code_).run(stack);
    // A script may assign to a buffer, which then has to stay the tensor that the engine knows.
    for (const auto& [object, slot, tensor] : buffers_) {
      const c10::IValue& now = object->getSlot(slot);
      if (!now.isTensor() || now.toTensor().is_same(tensor)) continue;
      tensor.set_data(now.toTensor().detach());
      object->setSlot(slot, tensor);
    }
    std::vector<at::Tensor> outputs;
    flatten(stack.front(), outputs);
    return outputs;
  }

 private:
  struct Buffer {
    jit::ObjectPtr object;
    size_t slot;
    at::Tensor tensor;
  };

  void add_tensors(size_t module, PythonModel& model, bool is_first, auto& own) {
    const jit::ObjectPtr object = modules_[module]._ivalue();
    const c10::ClassType& type = *modules_[module].type();
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      const c10::IValue& value = object->getSlot(slot);
      if (!value.isTensor() || !(type.is_parameter(slot) || type.is_buffer(slot))) continue;
      const std::string name =
          paths_[module] + (module > 0 ? "." : "") + type.getAttributeName(slot);
      const at::Tensor& tensor = value.toTensor();
      if (is_first && type.is_parameter(slot)) model.add_parameter(name, tensor);
      if (is_first && type.is_buffer(slot)) model.add_buffer(name, tensor, /*persistent=*/true);
      const at::Tensor& kept = own[tensor.unsafeGetTensorImpl()] =
          model.tensor_named(name, tensor.sizes());
      if (type.is_buffer(slot)) buffers_.push_back({object, slot, kept});
    }
  }

  void change_attributes(const std::function<at::Tensor(const at::Tensor&)>& change) {
    for (const jit::Module& module : modules_) {
      const jit::ObjectPtr object = module._ivalue();
      for (size_t slot = 0; slot < object->slots().size(); ++slot) {
        const c10::IValue value = object->getSlot(slot);
        if (value.isTensor() && value.toTensor().defined())
          object->setSlot(slot, change(value.toTensor()));
        if (!value.isList()) continue;
        const c10::impl::GenericList list = value.toList();
        for (size_t i = 0; i < list.size(); ++i) {
          if (list.get(i).isTensor()) list.set(i, change(list.get(i).toTensor()));
        }
      }
    }
  }

  // The graph is not optimised: a fused kernel would read weights behind the dispatcher's back.
  void prepare_for(at::Device device) {
    const c10::InferenceMode for_training_too(false);
    const auto moved = [&](const at::Tensor& tensor) {
      return tensor.device() == device || tensor.dim() == 0 ? tensor : tensor.to(device);
    };
    change_attributes(moved);
    const std::shared_ptr<jit::Graph> graph = root_.get_method("forward").graph()->copy();
    jit::Inline(*graph);
    for_each_node(graph->block(), [&](jit::Node& node) {
      if (node.kind() != c10::prim::Constant || !node.hasAttribute(c10::attr::value)) return;
      if (node.output()->type()->kind() == c10::TypeKind::DeviceObjType) {
        node.s_(c10::attr::value, device.str());
      } else if (node.kindOf(c10::attr::value) == jit::AttributeKind::t) {
        node.t_(c10::attr::value, moved(node.t(c10::attr::value)));
      }
    });
    code_.emplace(graph, "forward");
    device_ = device;
  }

  jit::Stack arguments(const std::vector<at::Tensor>& inputs) const {
    const c10::FunctionSchema& schema = root_.get_method("forward").function().getSchema();
    std::span<const at::Tensor> rest = inputs;
    jit::Stack stack{root_._ivalue()};
    for (const c10::Argument& formal : std::span(schema.arguments()).subspan(1)) {
      std::optional<c10::IValue> value = fill(formal.type(), rest);
      if (!value) value = formal.default_value();
      if (!value) break;
      stack.push_back(std::move(*value));
    }
    if (rest.empty() && stack.size() == schema.arguments().size()) return stack;
    throw UsageError(c10::str("the model got ", inputs.size(), " tensors for ", schema,
                              "; give it one for each tensor, and defaults for other arguments"));
  }

  jit::Module root_;
  std::vector<jit::Module> modules_;
  std::vector<std::string> paths_;
  std::vector<Buffer> buffers_;
  BakedIn baked_in_;
  std::optional<at::Device> device_;
  std::optional<jit::Code> code_;
};

}  // namespace

std::unique_ptr<Forward> load_torchscript(const std::filesystem::path& file,
                                          const ExportedOptions& options,
                                          std::shared_ptr<PythonModel>& model) {
  const zero::PauseInterception pause;  // The caller may be inside build_deferred.
  const bool is_first = model == nullptr;
  if (is_first && !options.recompute.empty()) {
    throw UsageError("ExportedOptions::recompute needs a .pt2 file; save one with torch.export");
  }
  const jit::Module root = jit::load(file.string(), at::kCPU);
  if (is_first) {
    model = std::make_shared<PythonModel>(root.type()->name().value().name(),
                                          options.ignore_custom_backward);
  }
  return std::make_unique<ScriptForward>(root, *model, is_first);
}

}  // namespace tessera::exported
