#include "integrations/exported/python_model.h"

#include <algorithm>

#include "engine/files/file.h"
#include "offload/host_copy.h"
#include "tessera/error.h"

namespace tessera::exported {
namespace {

/// The engine tells a norm or an embedding by the name of its class.
struct PythonModule final : torch::nn::Module, PythonState {
  using Module::Module;
};

std::string or_module(const std::string& class_name) {
  return class_name.empty() ? "Module" : class_name;
}

/// The module's path and the own name.
std::pair<std::string, std::string> split_name(const std::string& name) {
  const size_t dot = name.rfind('.');
  return {dot == std::string::npos ? "" : name.substr(0, dot), name.substr(dot + 1)};
}

}  // namespace

PythonModel::PythonModel(const std::string& class_name, bool ignores_custom_backward)
    : ExportedModel(or_module(class_name)), ignores_custom_backward_(ignores_custom_backward) {
  places_.emplace("", Place{this, this});
}

PythonModel::Place PythonModel::place_of(const std::string& path, const std::string& class_name) {
  if (const auto found = places_.find(path); found != places_.end()) return found->second;
  const auto [parent, own] = split_name(path);
  const auto made = std::make_shared<PythonModule>(or_module(class_name));
  children_.push_back(place_of(parent).module->register_module(own, made));
  return places_[path] = {made.get(), made.get()};
}

void PythonModel::add_module(const std::string& path, const std::string& class_name) {
  place_of(path, class_name);
}

std::pair<PythonModel::Place, std::string> PythonModel::claim(const std::string& name,
                                                              const at::Tensor& tensor) {
  if (!tensors_.emplace(name, tensor).second) {
    throw UsageError("it has two tensors named " + files::excerpt(name));
  }
  const auto [path, own] = split_name(name);
  return {place_of(path), own};
}

void PythonModel::add_parameter(const std::string& name, const at::Tensor& tensor) {
  const auto [place, own] = claim(name, tensor);
  if (!registered_.insert(tensor.unsafeGetTensorImpl()).second) {
    place.state->tied_parameters.emplace_back(own, tensor);
    return;
  }
  place.module->register_parameter(own, tensor, tensor.requires_grad());
  weights_.push_back({name, tensor, tensor.scalar_type()});
}

void PythonModel::add_buffer(const std::string& name, const at::Tensor& tensor, bool persistent) {
  const auto [place, own] = claim(name, tensor);
  place.module->register_buffer(own, tensor);
  if (!persistent) place.state->non_persistent_buffers.insert(own);
}

const at::Tensor& PythonModel::tensor_named(const std::string& name, at::IntArrayRef sizes) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end() && found->second.sizes() == sizes) return found->second;
  throw UsageError(c10::str("it has ", files::excerpt(name), " of the shape ", sizes,
                            ", which the first export lacks; export the same model twice"));
}

PythonModel::Bound PythonModel::bind(std::unique_ptr<Forward> program) {
  if (!program) return {};
  Bound bound{.program = nullptr, .paths = program->module_paths(), .modules = {}};
  for (const std::string& path : bound.paths) bound.modules.push_back(place_of(path).module);
  bound.program = std::move(program);
  return bound;
}

void PythonModel::set_programs(std::unique_ptr<Forward> main, std::unique_ptr<Forward> evaluation) {
  main_ = bind(std::move(main));
  evaluation_ = bind(std::move(evaluation));
}

void PythonModel::require_mode(const Bound& bound, const std::vector<bool>& training) const {
  const BakedIn& baked_in = bound.program->baked_in();
  const auto sentence = [&](const Finding& finding) {
    const std::string& path = bound.paths[finding.module];
    return (path.empty() ? "the model" : files::excerpt(path)) + " " + finding.what;
  };
  if (baked_in.custom_function && !ignores_custom_backward_ && at::GradMode::is_enabled()) {
    throw UsageError(
        "the exported model seems to have lost the backward of a custom function, in " +
        files::excerpt(*baked_in.custom_function) + "; write that with ordinary " +
        "operators, or set ExportedOptions::ignore_custom_backward if it is the true " +
        "derivative");
  }
  if (&bound == &evaluation_) {
    const auto trains = std::ranges::find(training, true);
    if (trains == training.end()) return;
    throw UsageError(
        sentence({static_cast<size_t>(trains - training.begin()), "is in training"}) +
        " mode, which the export for evaluation cannot run; call train() on the whole " +
        "model, and eval() on the other modules");
  }
  // A user who gives two files has said which mode the first is for.
  if (baked_in.was_exported_in_evaluation() && !evaluation_.program) {
    if (std::ranges::count(training, true) == 0) return;
    throw UsageError("the model was exported or traced in evaluation mode, in which " +
                     sentence(*baked_in.evaluates) + "; export it after model.train(), or call " +
                     "eval() to run and train it as it is");
  }
  for (const Finding& finding : baked_in.cannot_evaluate) {
    if (training[finding.module]) continue;
    throw UsageError(
        sentence(finding) + ", which Python may not do in evaluation; export the model " +
        "after model.eval() too, and give that file as ExportedOptions::evaluation or " +
        "--eval-model");
  }
}

void PythonModel::require_dtypes(const BakedIn& baked_in) const {
  for (const auto& [name, tensor, exported_as] : weights_) {
    if (tensor.scalar_type() == exported_as || !baked_in.dtypes.contains(exported_as)) continue;
    // The engine keeps such a norm in fp32, which its operator allows beside 16-bit inputs.
    if (tensors_.contains(name.substr(0, name.rfind('.') + 1) + "running_mean")) continue;
    throw UsageError(
        c10::str("the model was exported with ", files::excerpt(name), " in ", exported_as,
                 ", which its casts have baked in, and now that weight is ", tensor.scalar_type(),
                 "; export the model in ", tensor.scalar_type(), ", or ",
                 exported_as == at::kFloat
                     ? "use torch_autocast in place of bf16.enabled or fp16.enabled"
                     : "have the config keep its dtype, with bf16.enabled or fp16.enabled"));
  }
}

std::vector<at::Tensor> PythonModel::forward(const std::vector<at::Tensor>& inputs) {
  const Bound& bound = is_training() || !evaluation_.program ? main_ : evaluation_;
  const auto conditions = std::make_shared<Conditions>();
  for (const torch::nn::Module* each : bound.modules) {
    conditions->training.push_back(each->is_training());
  }
  require_mode(bound, conditions->training);
  require_dtypes(bound.program->baked_in());
  if (!tensors_.empty()) {
    conditions->device = tensors_.begin()->second.device();
  } else if (!inputs.empty() && inputs.front().defined()) {
    conditions->device = inputs.front().device();
  }
  std::vector<at::Tensor> moved = inputs;
  for (at::Tensor& each : moved) {
    if (!each.defined() || each.device() == conditions->device) continue;
    each = offload::upload(each, conditions->device, each.scalar_type());
  }
  return bound.program->run(moved, conditions);
}

}  // namespace tessera::exported
