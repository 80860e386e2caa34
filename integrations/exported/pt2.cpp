#include "integrations/exported/pt2.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "engine/config/nearest.h"
#include "engine/deferred/sourced.h"
#include "engine/model/patterns.h"
#include "integrations/exported/compile.h"
#include "integrations/exported/program/regions.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::exported {
namespace {

using Payloads = std::map<std::string, Payload>;

constexpr int64_t kMostEagerElements = 1 << 16;  // As in build_deferred.

const Payload& payload_of(const Payloads& payloads, const StateInput& state) {
  const auto found = payloads.find(state.name);
  if (found != payloads.end()) return found->second;
  throw UsageError("it lacks the values of " + files::excerpt(state.name) + "; export it again");
}

/// Makes the tensors of one file. Names that have the same place in it are one tied tensor.
class TensorReader {
 public:
  TensorReader(std::shared_ptr<const Archive> archive, bool defers)
      : archive_(std::move(archive)), defers_(defers) {}

  at::Tensor read(const StateInput& state, const Payload& payload) {
    const bool is_parameter = state.kind == StateInput::Kind::parameter;
    at::Tensor& made = made_[{payload.record, payload.offset, payload.dtype, payload.sizes,
                              payload.strides, is_parameter}];
    if (made.defined() && payload.extent > 0) return made;
    if (!is_parameter) return made = archive_->read(payload);
    return made = parameter(state.name, payload).set_requires_grad(payload.requires_grad);
  }

 private:
  struct Extent {
    int64_t end;
    std::string name;
  };

  at::Tensor parameter(const std::string& name, const Payload& payload) {
    const at::Tensor layout = at::empty_strided(
        payload.sizes, payload.strides, at::dtype(dtype_numbered(payload.dtype)).device(at::kMeta));
    if (layout.numel() > payload.extent) {
      throw UsageError("its parameter " + files::excerpt(name) + " is expanded; clone it");
    }
    if (!layout.is_non_overlapping_and_dense()) return archive_->read(payload).contiguous();
    claim(name, payload, layout.element_size());
    if (!defers_ || layout.numel() <= kMostEagerElements || !layout.is_floating_point()) {
      return archive_->read(payload);
    }
    return deferred::sourced(layout,
                             [archive = archive_, payload] { return archive->read(payload); });
  }

  /// Copies of them would train apart.
  void claim(const std::string& name, const Payload& payload, int64_t width) {
    if (payload.extent == 0) return;
    std::map<int64_t, Extent>& taken = extents_[payload.record];
    const int64_t begin = payload.offset * width;
    const int64_t end = begin + (payload.extent * width);
    const auto after = taken.lower_bound(end);
    if (after != taken.begin() && std::prev(after)->second.end > begin) {
      throw UsageError("its parameters " + files::excerpt(std::prev(after)->second.name) + " and " +
                       files::excerpt(name) +
                       " are two tensors over the same memory; tie them as " +
                       "one parameter, or clone one");
    }
    taken[begin] = {end, name};
  }

  using Sizes = std::vector<int64_t>;

  std::shared_ptr<const Archive> archive_;
  bool defers_;
  std::map<std::tuple<std::string, int64_t, int, Sizes, Sizes, bool>, at::Tensor> made_;
  std::map<std::string, std::map<int64_t, Extent>> extents_;  ///< By record and first byte.
};

void fold_recomputed(Program& program, const std::vector<std::string>& patterns) {
  std::vector<bool> chosen(program.modules.size());
  for (const std::string& pattern : patterns) {
    std::vector<std::string> called;
    bool fits_any = false;
    for (size_t i = 1; i < chosen.size(); ++i) {
      if (program.modules[i].class_name.empty()) continue;
      if (fitting_part(pattern, called.emplace_back(program.modules[i].path))) {
        chosen[i] = fits_any = true;
      }
    }
    if (fits_any) continue;
    throw UsageError("ExportedOptions::recompute has " + files::excerpt(pattern) + ", which fits " +
                     "no module that it calls; the nearest names are " +
                     c10::Join(", ", config::nearest(pattern, called, 3)));
  }
  fold_calls(program.graph, chosen);
}

class Pt2Forward final : public Forward {
 public:
  Pt2Forward(Program program, std::vector<at::Tensor> state, const std::string& exported_on,
             const CheckpointOptions& recompute)
      : program_(std::move(program)),
        state_(std::move(state)),
        compiled_(compile(program_, exported_on, recompute)) {
    program_.graph.nodes = {};
    for (const InputRules::Input& each : program_.input_rules.inputs) {
      input_dtypes_.push_back(dtype_numbered(each.dtype));
    }
    for (size_t i = 0; i < state_.size(); ++i) {
      if (program_.state[i].kind != StateInput::Kind::parameter) continue;
      weights_.emplace(state_[i].scalar_type(), state_[i]);
    }
  }

  const BakedIn& baked_in() const override { return compiled_.baked_in; }

  std::vector<std::string> module_paths() const override {
    std::vector<std::string> paths;
    paths.reserve(program_.modules.size());
    for (const PythonModuleInfo& each : program_.modules) paths.push_back(each.path);
    return paths;
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                              const std::shared_ptr<const Conditions>& conditions) override {
    check(inputs, conditions->device);
    std::vector<c10::IValue> given(program_.value_count);
    for (size_t i = 0; i < inputs.size(); ++i) given[program_.user_inputs[i]] = inputs[i];
    for (size_t i = 0; i < state_.size(); ++i) {
      if (program_.state[i].kind == StateInput::Kind::constant)
        follow(state_[i], conditions->device);
      given[program_.state[i].value] = state_[i];
    }
    Stack stack;
    for (const Argument& each : program_.graph.inputs) {
      stack.push_back(each.kind == Argument::Kind::value ? given[each.value] : c10::IValue());
    }
    Frame frame{conditions, std::vector<c10::IValue>(program_.value_count)};
    compiled_.block->run(frame, stack);
    std::vector<at::Tensor> outputs;
    for (size_t i = 0; i < stack.size(); ++i) {
      if (const std::optional<ValueId> target = program_.mutated[i]) {
        const at::NoGradGuard no_grad;
        given[*target].toTensor().copy_(stack[i].toTensor());
      } else {
        outputs.push_back(as_output(stack[i]));
      }
    }
    return outputs;
  }

 private:
  static void follow(at::Tensor& constant, at::Device device) {
    if (constant.device() == device) return;
    const c10::InferenceMode for_training_too(false);
    constant = constant.to(device);
  }

  /// A floating-point input follows the weights if they have been cast.
  at::ScalarType dtype_of_input(size_t input) const {
    const auto weight = weights_.find(input_dtypes_[input]);
    return weight != weights_.end() ? weight->second.scalar_type() : input_dtypes_[input];
  }

  void check(const std::vector<at::Tensor>& inputs, at::Device device) const {
    const InputRules& rules = program_.input_rules;
    std::vector<InputShape> shapes(inputs.size());
    for (size_t i = 0; i < inputs.size() && inputs.size() == rules.inputs.size(); ++i) {
      const at::Tensor& input = inputs[i];
      if (!input.defined() || input.layout() != at::kStrided) {
        throw UsageError("the exported model's " + rules.title(i) + " must be a dense tensor");
      }
      const at::ScalarType dtype = input.scalar_type();
      const bool is_autocast = input_dtypes_[i] == at::kFloat &&
                               at::autocast::is_autocast_enabled(device.type()) &&
                               dtype == at::autocast::get_autocast_dtype(device.type());
      if (dtype != input_dtypes_[i] && dtype != dtype_of_input(i) && !is_autocast) {
        throw UsageError(c10::str("the exported model's ", rules.title(i), " is ", dtype,
                                  ", and must be ", dtype_of_input(i), "; convert it"));
      }
      shapes[i] = {input.sizes(), input.strides(), input.storage_offset()};
    }
    rules.check(shapes);
  }

  Program program_;
  std::vector<at::Tensor> state_;
  Compiled compiled_;
  std::vector<at::ScalarType> input_dtypes_;
  std::map<at::ScalarType, at::Tensor> weights_;  ///< The first of each dtype in the export.
};

}  // namespace

std::unique_ptr<Forward> load_pt2(const std::shared_ptr<const Archive>& archive,
                                  const ExportedOptions& options,
                                  std::shared_ptr<PythonModel>& model) {
  const zero::PauseInterception pause;  // The caller may be inside build_deferred.
  Program program = archive->program();
  const Payloads payloads = archive->payloads();
  const bool is_first = model == nullptr;
  if (is_first) {
    model = std::make_shared<PythonModel>(program.modules[0].class_name,
                                          options.ignore_custom_backward);
    for (const auto& [path, class_name] : program.modules) model->add_module(path, class_name);
    fold_recomputed(program, options.recompute);
  }
  TensorReader reader(archive, options.deferred);
  const auto add = [&](const StateInput& input, const Payload& payload) {
    at::Tensor tensor = reader.read(input, payload);
    if (input.kind == StateInput::Kind::parameter) {
      model->add_parameter(input.name, tensor);
    } else if (input.kind != StateInput::Kind::constant) {
      model->add_buffer(input.name, tensor, /*persistent=*/input.kind == StateInput::Kind::buffer);
    }
    return tensor;
  };
  std::vector<at::Tensor> state;
  for (const StateInput& each : program.state) {
    const Payload& payload = payload_of(payloads, each);
    if (!is_first && each.kind != StateInput::Kind::constant) {
      state.push_back(model->tensor_named(each.name, payload.sizes));
      continue;
    }
    state.push_back(add(each, payload));
  }
  // A strict export's graph lacks the unused tensors, and the further names of tied ones.
  for (const auto& [name, payload] : payloads) {
    if (!is_first || !payload.is_in_state_dict || model->has_tensor(name)) continue;
    add({payload.is_parameter ? StateInput::Kind::parameter : StateInput::Kind::buffer, name},
        payload);
  }
  const std::string exported_on =
      program.state.empty() ? "cpu" : payload_of(payloads, program.state.front()).device;
  return std::make_unique<Pt2Forward>(std::move(program), std::move(state), exported_on,
                                      options.recompute_options);
}

}  // namespace tessera::exported
