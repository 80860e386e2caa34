#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "tessera/checkpoints.h"
#include "tessera/config.h"
#include "tessera/export.h"
#include "tessera/log.h"
#include "tessera/memory.h"
#include "tessera/monitor.h"
#include "tessera/optimizers.h"
#include "tessera/world.h"

namespace torch::nn {
class Module;
}

namespace tessera {

struct EngineCore;

/// Any `torch::nn::Module`, given by `shared_ptr` or by its holder.
struct ModulePtr : std::shared_ptr<torch::nn::Module> {
  template <class M>
  ModulePtr(std::shared_ptr<M> module) : shared_ptr(std::move(module)) {}
  template <class Holder, class = typename Holder::ContainedType>
  ModulePtr(const Holder& holder) : shared_ptr(holder.ptr()) {}
};

/// A further module to train. Its tensors are named "<name>.<own name>".
struct NamedModule {
  std::string name;
  ModulePtr module;
};

struct EngineOptions {
  /// The main optimizer and its scheduler. Each wins over the config's section.
  OptimizerSource optimizer = {};
  SchedulerSource scheduler = {};
  std::vector<ParameterGroup> parameter_groups = {};
  std::vector<NamedModule> modules = {};
  std::vector<NamedOptimizer> optimizers = {};
  /// By default `World::from_environment()`.
  std::optional<World> world = {};
  /// By default the GPU of the local rank, or the CPU where there is none.
  std::optional<at::Device> device = {};
  /// Threads of the CPU update. By default this rank's share of the machine's cores.
  int threads = 0;
  LogSink log = {};
  /// A safetensors file, or a folder of them, that fills the model's parameters and buffers.
  std::filesystem::path weights = {};
  WeightSink on_weights = {};
  /// Beside those of the config. Only rank 0's are called.
  std::vector<std::shared_ptr<Monitor>> monitors = {};
};

struct BackwardOptions {
  /// What the loss is a mean over, such as its tokens. 0 drops the gradient. Left unset, the
  /// micro-batch weighs 1, and several calls before one `step` add up.
  std::optional<double> weight = {};
  bool retain_graph = false;
};

enum class StepResult { accumulating, applied, skipped };

struct StateDictOptions {
  /// The other ranks take part and get an empty result.
  bool rank0_only = false;
};

struct FreezeOptions {
  /// Thaws the parameters once this many updates have been applied.
  std::optional<int64_t> until_update = {};
};

/// Where a parameter stands with the optimizers.
struct ParameterInfo {
  std::string name;
  std::optional<std::string> optimizer;  ///< Empty text for the main one; unset for none.
  size_t group = 0;
  bool frozen = false;
  double lr = 0;
  std::optional<double> weight_decay;  ///< Unset where the optimizer does not tell.
};

/// Prints the parameters as a table.
TESSERA_API std::ostream& operator<<(std::ostream& out, const std::vector<ParameterInfo>& table);

/// Trains a model under a DeepSpeed config. Use it from one thread at a time.
///
/// Calls marked *collective* must be made by every rank, in the same order. If one rank makes
/// another call, throws or dies, the others throw `PeerError`.
class TESSERA_API Engine {
 public:
  /// Collective. Moves and casts the model in place, and gives it rank 0's weights and buffers.
  static Engine initialize(const ModulePtr& model, const Config& config,
                           const EngineOptions& options = {});

  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  /// The model stays usable, except for weights sharded at stage 3: see `destroy`.
  ~Engine();

  /// Returns `fn(inputs...)`, run with tensor inputs on the device, under the caller's autocast or
  /// else the config's. Collective at stage 3, in evaluation too.
  template <class Fn, class... Inputs>
  auto forward(Fn&& fn, Inputs&&... inputs) {
    std::tuple<decltype(prepare(std::forward<Inputs>(inputs)))...> ready(
        prepare(std::forward<Inputs>(inputs))...);
    using Result = std::decay_t<decltype(std::apply(fn, ready))>;
    if constexpr (std::is_void_v<Result>) {
      run_forward([&] { std::apply(fn, ready); });
    } else {
      std::optional<Result> result;
      run_forward([&] { result.emplace(std::apply(fn, ready)); });
      return Result(std::move(*result));
    }
  }

  /// Collective. Adds the gradient of `loss`, a mean over this rank's micro-batch.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  /// Collective. Call it after every micro-batch: it updates on the accumulation boundary, unless
  /// a gradient is non-finite on some rank or every micro-batch had weight 0.
  StepResult step();

  /// Drops the gradients of the open accumulation window, and starts it afresh. Every rank must.
  void zero_grad();

  /// Whether the next `step` updates.
  bool is_gradient_accumulation_boundary() const;
  /// Makes the next `step` update, on however many micro-batches the window then holds.
  void close_accumulation_window();
  /// Overrides the count of micro-batches until it is called again; `std::nullopt` restores it.
  void set_gradient_accumulation_boundary(std::optional<bool> boundary);
  /// Between updates: changes the accumulation steps, or the micro-batch and with it the batch.
  void set_train_batch_size(int64_t size);
  void set_train_micro_batch_size(int64_t size);

  /// The main optimizer or a named one. Its groups' options are read at every update.
  std::shared_ptr<torch::optim::Optimizer> optimizer(const std::string& name = {}) const;
  /// Replaces that optimizer's scheduler, or with `{}` removes it. The engine steps it after each
  /// applied update.
  void set_scheduler(const SchedulerSource& scheduler, const std::string& name = {});
  /// Collective. Steps a `ReduceLROnPlateauScheduler` with the mean of the ranks' metrics.
  void step_scheduler(double metric, const std::string& name = {});
  /// Appends a group to that optimizer, moving its parameters out of the optimizer's other groups.
  void add_parameter_group(const ParameterGroup& group, const std::string& name = {});
  /// Stops or resumes training the parameters that fit `patterns`. Their optimizer state is kept.
  void freeze(const std::vector<std::string>& patterns, const FreezeOptions& options = {});
  void unfreeze(const std::vector<std::string>& patterns);
  std::vector<ParameterInfo> parameter_table() const;

  /// Collective. Full fp32 weights, and rank 0's buffers, on the host under the model's names.
  StateDict state_dict(const StateDictOptions& options = {});
  /// Collective. One parameter's full fp32 value, on the host.
  at::Tensor get_parameter(const std::string& name);
  /// Collective. Sets a parameter, and its master, to rank 0's `value`.
  void set_parameter(const std::string& name, const at::Tensor& value);
  /// Collective. The mean gradient of the window so far, unscaled and unclipped, on the host.
  /// Undefined if no rank has used the parameter.
  at::Tensor get_gradient(const std::string& name);
  /// Collective. The parameter's optimizer state under LibTorch's names, such as "exp_avg" and
  /// "step", on the host. Empty before its first update.
  StateDict get_optimizer_state(const std::string& name);
  /// Collective. The parameters that fit `patterns` start again as before their first update.
  void reset_optimizer_state(const std::vector<std::string>& patterns);
  /// Collective. Gives the parameters that fit `patterns` rank 0's entries of `state`, named as by
  /// `get_optimizer_state`. Each has the parameter's shape, or is one number for all its elements.
  void set_optimizer_state(const std::vector<std::string>& patterns, const StateDict& state);
  /// Collective. Runs `fn` with the parameters that fit `patterns` whole, at any stage. Rank 0's
  /// edits to them persist on every rank.
  void with_gathered(const std::vector<std::string>& patterns, const std::function<void()>& fn);

  /// Collective. Saves all that training needs to go on, and returns the checkpoint's folder.
  /// `folder` must be the same one on every rank. What another run wrote there is never removed.
  std::filesystem::path save_checkpoint(const std::filesystem::path& folder,
                                        const SaveOptions& options = {});
  /// Waits until an asynchronous save is published, and throws if it failed.
  void wait_for_checkpoint();
  /// Collective. Loads on any ranks, stage, offload and precision. It returns nothing only if the
  /// folder has no checkpoint. If it throws `FileError`, the engine is as it was.
  std::optional<LoadReport> load_checkpoint(const std::filesystem::path& folder,
                                            const LoadOptions& options = {});
  /// Makes later saves and loads carry `state` under this name.
  void register_state(const std::string& name, Stateful state);
  /// Collective. Loads parameters and buffers alone, a slice at a time, from a checkpoint or from
  /// safetensors files: one, an index or a folder.
  LoadReport load_weights(const std::filesystem::path& path, const WeightOptions& options = {});
  /// Collective. Rank 0 writes whole weights, by default in the model's dtype, to `path` if that
  /// ends in ".safetensors" and otherwise to "model.safetensors" in it.
  void save_16bit_model(const std::filesystem::path& path,
                        std::optional<at::ScalarType> dtype = {});

  /// Gives rank 0's `value` to the monitors, at the present step. Not collective.
  void record(const std::string& name, double value);

  /// Collective. Hands whole weights back to the model and frees all else, the state of fused
  /// optimizers too. No call may follow.
  void destroy();

  int rank() const;
  int local_rank() const;
  int world_size() const;
  const World& world() const;
  at::Device device() const;
  at::ScalarType dtype() const;
  /// The config with its defaults and its batch sizes filled in.
  const Config& config() const;
  std::shared_ptr<torch::nn::Module> module() const;
  MemoryReport memory() const;

  /// Each group's rate, and its momentum or first beta, in the next update.
  std::vector<double> get_lr(const std::string& name = {}) const;
  std::vector<double> get_mom(const std::string& name = {}) const;
  /// The norm of that optimizer's gradients at the last boundary, before clipping.
  double get_global_grad_norm(const std::string& name = {}) const;
  double loss_scale() const;
  bool was_step_applied() const;
  /// Accumulation boundaries so far, skipped updates included.
  int64_t global_steps() const;
  int64_t global_samples() const;
  int64_t micro_steps() const;
  int64_t skipped_steps() const;
  int64_t train_batch_size() const;
  int64_t train_micro_batch_size_per_gpu() const;
  int64_t gradient_accumulation_steps() const;
  int zero_optimization_stage() const;
  bool fp16_enabled() const;
  bool bfloat16_enabled() const;

 private:
  friend class Ema;

  explicit Engine(std::shared_ptr<EngineCore> core);
  EngineCore& core() const;
  void run_forward(const std::function<void()>& fn);
  at::Tensor to_device(const at::Tensor& input) const;

  template <class Input>
  decltype(auto) prepare(Input&& input) const {
    if constexpr (std::is_same_v<std::decay_t<Input>, at::Tensor>) {
      return to_device(input);
    } else if constexpr (std::is_same_v<std::decay_t<Input>, std::vector<at::Tensor>>) {
      std::vector<at::Tensor> moved(input);
      for (at::Tensor& tensor : moved) tensor = to_device(tensor);
      return moved;
    } else {
      return std::forward<Input>(input);
    }
  }

  std::shared_ptr<EngineCore> core_;
};

}  // namespace tessera
