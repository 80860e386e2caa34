#include "engine/deferred/recorder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <set>
#include <span>
#include <string_view>
#include <utility>

namespace tessera::deferred {
namespace {

using torch::jit::Stack;

enum class Route {
  record,
  /// Let it run, and see the operators that it is made of. For those that touch no values.
  descend,
  /// Let it run on real values.
  compute,
};

bool is_large(const at::Tensor& tensor) { return tensor.numel() > kSmallNumel; }

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool only_makes_views(const c10::OperatorHandle& op) {
  if (op.hasTag(at::Tag::inplace_view)) return !op.schema().name().starts_with("aten::resize");
  return std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  });
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

// False if the operator takes only the shape of `tensor`, or overwrites all its storage. The work
// that went into it is then never replayed.
bool reads_values(const c10::FunctionSchema& schema, const c10::Argument& argument,
                  const at::Tensor& tensor) {
  static const std::set<std::string_view> kFills{
      "aten::bernoulli_", "aten::cauchy_",    "aten::copy_",       "aten::exponential_",
      "aten::fill_",      "aten::geometric_", "aten::log_normal_", "aten::normal_",
      "aten::random_",    "aten::uniform_",   "aten::zero_"};
  const std::string_view name = schema.name();
  if (is_written(argument)) {
    return !((argument.is_out() || kFills.contains(name)) && covers_storage(tensor));
  }
  const bool factory =
      name.starts_with("aten::new_") || (name.starts_with("aten::") && name.ends_with("_like"));
  return !(factory && argument.name() == "self");
}

// torch::tensor fills what it allocates through a pointer. It is the one factory that switches off
// autograd but not the tracking of views.
bool is_inside_torch_tensor() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality) &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
}

// One intercepted operator, on its way to becoming a step.
class Recording {
 public:
  Recording(const zero::OperatorCall& call, StorageList& made)
      : call_(call),
        schema_(call.op.schema()),
        given_(call.stack.end() - std::ssize(schema_.arguments()), call.stack.end()),
        made_(made) {}

  /// Returns `record` if the call now has its results, and otherwise what to do instead.
  Route attempt() {
    if (const Route route = choose_route(); route != Route::record) return route;
    capture();
    std::optional<Stack> returns = shapes_of_returns();
    if (sources_.empty() && !(returns && makes_weights(*returns))) return Route::compute;
    if (returns && touches_no_values(*returns)) return Route::descend;

    draw_seed();
    if (!returns || needs_values(*returns)) {
      std::vector<c10::Storage> values;
      values.reserve(sources_.size());
      for (DeferredStorage* source : sources_) values.push_back(source->read());
      returns = step_->run(values, at::kCPU);
    }
    if (!fits_recipes(*returns)) return Route::compute;
    commit(*returns);
    return Route::record;
  }

  /// Gives memory to the arguments that the operator writes, and copies in place of those it reads.
  void supply_values() const {
    call_.for_each_tensor([](const at::Tensor& tensor, bool written) {
      DeferredStorage* storage = DeferredStorage::of(tensor);
      if (storage != nullptr && written) storage->materialise();
    });
    for (c10::IValue& argument : given_) {
      argument = map_tensors(argument, [](const at::Tensor& tensor) {
        DeferredStorage* storage = DeferredStorage::of(tensor);
        return storage != nullptr ? View::of(tensor).on(storage->read()) : tensor;
      });
    }
  }

 private:
  Route choose_route() const {
    for (const c10::IValue& value : given_) {
      if (!value.isStorage()) continue;
      // This is set_, which compares the pointers of the old storage and the new.
      if (DeferredStorage* storage = DeferredStorage::of(value.toStorage())) storage->materialise();
      return Route::compute;
    }
    bool any_deferred = false;
    bool any_large = false;
    bool recordable = true;
    call_.for_each_tensor([&](const at::Tensor& tensor, bool written) {
      DeferredStorage* storage = DeferredStorage::of(tensor);
      if (storage != nullptr && storage->is_overused()) storage->materialise();
      const bool deferred = DeferredStorage::of(tensor) != nullptr;
      any_deferred |= deferred;
      any_large |= is_large(tensor);
      recordable &= deferred || (!written && tensor.is_cpu() && tensor.layout() == at::kStrided);
    });
    if (only_makes_views(call_.op)) return any_deferred ? Route::descend : Route::compute;
    if (call_.op.hasTag(at::Tag::nondeterministic_seeded) && !generator_argument(schema_)) {
      // randn and its kin come down to an operator that takes a generator.
      return schema_.name().starts_with("aten::rand") ? Route::descend : Route::compute;
    }
    const bool leaves_cpu = std::ranges::any_of(given_, [](const c10::IValue& value) {
      return value.isDevice() && !value.toDevice().is_cpu();
    });
    const bool ordinary = !any_deferred && (any_large || is_inside_torch_tensor());
    return recordable && !leaves_cpu && !ordinary ? Route::record : Route::compute;
  }

  void capture() {
    step_ = std::make_shared<RecordedOp>(call_.op);
    for (size_t i = 0; i < given_.size(); ++i) {
      step_->arguments.push_back(map_tensors(given_[i], [&](const at::Tensor& tensor) {
        step_->operands.push_back(operand(tensor, schema_.arguments()[i]));
        return at::Tensor();
      }));
    }
    if (const auto index = generator_argument(schema_)) step_->arguments[*index] = c10::IValue();
  }

  RecordedOp::Operand operand(const at::Tensor& tensor, const c10::Argument& argument) {
    DeferredStorage* storage = DeferredStorage::of(tensor);
    if (storage == nullptr) {
      const bool fixed = !tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return {.constant = fixed ? tensor : tensor.detach().clone()};
    }
    const size_t index = std::ranges::find(sources_, storage) - sources_.begin();
    if (index == sources_.size()) {
      sources_.push_back(storage);
      step_->inputs.push_back({.recipe = {.nbytes = storage->nbytes()}});
    }
    RecordedOp::Input& input = step_->inputs[index];
    input.written |= is_written(argument);
    if (reads_values(schema_, argument, tensor)) input.recipe = storage->recipe();
    if (input.recipe.step) step_->depth = std::max(step_->depth, input.recipe.step->depth + 1);
    return {.input = index, .view = View::of(tensor)};
  }

  // Empty where shapes depend on values, where Meta has no kernel, and for a mistaken call, which
  // the real run then reports.
  std::optional<Stack> shapes_of_returns() {
    for (DeferredStorage* source : sources_)
      shapes_.push_back(allocate(source->nbytes(), at::kMeta));
    try {
      return step_->run(shapes_, at::kMeta);
    } catch (const c10::Error&) {
      return std::nullopt;
    }
  }

  // Large tables of indices or flags are no weights, and are often filled through a pointer.
  bool makes_weights(const Stack& returns) const {
    return std::ranges::any_of(step_->new_tensors(returns), [](const at::Tensor& tensor) {
      return is_large(tensor) && (tensor.is_floating_point() || tensor.is_complex());
    });
  }

  // A question about shapes, or a view that the schema does not declare.
  bool touches_no_values(const Stack& returns) const {
    if (schema_.is_mutable() || returns.empty()) return false;
    const std::vector<at::Tensor> tensors = step_->new_tensors(returns);
    return tensors.empty() || std::ranges::any_of(tensors, [&](const at::Tensor& tensor) {
             return std::ranges::any_of(shapes_, [&](const c10::Storage& shape) {
               return tensor.has_storage() && tensor.storage().is_alias_of(shape);
             });
           });
  }

  bool needs_values(const Stack& returns) const {
    const std::vector<at::Tensor> tensors = step_->new_tensors(returns);
    return tensors.empty() ? !schema_.is_mutable() : std::ranges::none_of(tensors, is_large);
  }

  // A recipe can neither resize an argument nor make a sparse or quantized tensor.
  bool fits_recipes(const Stack& returns) const {
    for (size_t i = 0; i < returns.size(); ++i) {
      const c10::IValue* argument = returned_argument(i);
      if (argument != nullptr && argument->toTensor().sizes() != returns[i].toTensor().sizes()) {
        return false;
      }
    }
    return std::ranges::all_of(step_->new_tensors(returns), [](const at::Tensor& tensor) {
      return tensor.layout() == at::kStrided && !tensor.is_quantized();
    });
  }

  const c10::IValue* returned_argument(size_t result) const {
    const c10::AliasInfo* alias = schema_.returns()[result].alias_info();
    for (size_t i = 0; alias != nullptr && i < given_.size(); ++i) {
      const c10::AliasInfo* candidate = schema_.arguments()[i].alias_info();
      if (candidate != nullptr && *candidate == *alias) return &given_[i];
    }
    return nullptr;
  }

  void draw_seed() {
    if (const auto index = generator_argument(schema_)) {
      const auto generator = given_[*index].toOptional<at::Generator>();
      step_->seed = at::empty({}, at::kLong).random_(generator).item<int64_t>();
    }
  }

  void commit(Stack& returns) {
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (step_->inputs[i].written) sources_[i]->rewrite({sources_[i]->nbytes(), step_, i});
    }
    for (size_t i = 0; i < returns.size(); ++i) {
      const c10::IValue* argument = returned_argument(i);
      returns[i] = argument != nullptr
                       ? *argument
                       : map_tensors(returns[i], [&](const at::Tensor& t) { return result(t); });
    }
    torch::jit::drop(call_.stack, given_.size());
    call_.stack.insert(call_.stack.end(), returns.begin(), returns.end());
  }

  at::Tensor result(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    const size_t output = step_->inputs.size() + step_->results.size();
    const View& view = step_->results.emplace_back(
        View::of(covers_storage(tensor) ? tensor : at::empty_like(tensor, at::device(at::kMeta))));
    if (!tensor.is_meta() && !is_large(tensor)) return tensor;

    // What `empty` and its kin return would differ from one replay to the next.
    const bool uninitialised =
        schema_.name().starts_with("aten::empty") || schema_.name().starts_with("aten::new_empty");
    auto storage = c10::make_intrusive<DeferredStorage>(
        Recipe{view.nbytes(), uninitialised ? nullptr : step_, output});
    made_.emplace_back(storage);
    return view.on(c10::Storage(std::move(storage)));
  }

  const zero::OperatorCall& call_;
  const c10::FunctionSchema& schema_;
  std::span<c10::IValue> given_;
  StorageList& made_;
  std::shared_ptr<RecordedOp> step_;
  std::vector<DeferredStorage*> sources_;  // One for each input of the step.
  std::vector<c10::Storage> shapes_;       // Their twins on the Meta device.
};

}  // namespace

void record(const zero::OperatorCall& call, StorageList& made) {
  Route route = Route::record;
  {
    const zero::PauseInterception pause;
    Recording recording(call, made);
    route = recording.attempt();
    if (route == Route::compute) recording.supply_values();
  }
  if (route == Route::compute) call.proceed();
  if (route == Route::descend) {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER,
                                    call.keys.highestPriorityTypeId());
    call.op.redispatchBoxed(call.keys & below, &call.stack);
  }
}

}  // namespace tessera::deferred
