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

class EmaWeights;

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
  /// `initialize` makes that GPU the current one.
  std::optional<at::Device> device = {};
  /// Threads of the CPU update. By default this rank's share of the machine's cores, less one
  /// for the forward where the update overlaps a GPU's and that leaves three or more.
  int threads = 0;
  LogSink log = {};
  /// A safetensors file, or a folder of them, that fills the model's parameters and buffers.
  std::filesystem::path weights = {};
  /// Gets each gather and release at stage 3. An exception from it or from a monitor is a warning.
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
  /// Where rules of `tessera.freeze` overlap, the last one's `until` holds, unless one has none.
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
///
/// An engine or a world may be a global. At exit, a rank lets its GPU finish the collectives that
/// it has issued, and ends NCCL. Calling `exit` inside a collective call ends the world. A forked
/// child may exit as it likes. Writing to a dead rank raises no SIGPIPE.
class TESSERA_API Engine {
 public:
  /// Collective. Moves and casts the model in place, and gives it rank 0's weights and buffers.
  ///
  /// If a parameter is fp64, nothing is cast but 16-bit parameters, to fp32. `dtype` is then Double
  /// if most of the weights are.
  /// Master weights start from the weights as rounded to 16 bits. Two trainable tensors over the
  /// same memory, as `set_data` makes them, are refused. If the model later gains or replaces a
  /// parameter, the next update, save or load is refused.
  ///
  /// The ranks' configs may differ only in `nvme_path`, `tessera.trace` and the monitors' folders.
  /// If a parameter's dtype differs between ranks, there is a warning; for fp64 or a buffer, it is
  /// an error. The memory check counts cgroup limits and all ranks on the machine.
  ///
  /// After an exception, the model and your optimizers are still usable. If a factory or the ranks'
  /// hyperparameters were refused, the model has already been moved and cast, and at stage 3 a
  /// deferred model stays sharded.
  static Engine initialize(const ModulePtr& model, const Config& config,
                           const EngineOptions& options = {});

  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  /// The model stays usable, except for weights sharded at stage 3: see `destroy`.
  ~Engine();

  /// Returns `fn(inputs...)`, run with tensor inputs on the device, under the caller's autocast or
  /// else the config's. Collective at stage 3, in evaluation too.
  ///
  /// It is collective at every stage if the model has a `SyncBatchNorm`, or an `Embedding` or
  /// `EmbeddingBag` with `max_norm`, whose rows every rank rescales if any rank looks them up. The
  /// caller's own autocast does not turn on loss scaling; only fp16 in the config does.
  ///
  /// At stage 3:
  /// - `fn` must not call `backward`, `step` or a save.
  /// - A weight's pointer is valid only just after an operator has used it. A write through it
  ///   would be lost, so the first pass and every hundredth look for one and throw.
  /// - A call without gradients gathers at least what one pass of the last such call did.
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

  /// `tensor.to(device())`, through pinned memory, so that the host does not wait for the GPU.
  /// `forward` does this to its inputs.
  at::Tensor to_device(const at::Tensor& tensor) const;

  /// Collective. Adds the gradient of `loss`, a mean over this rank's micro-batch.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  /// Collective. Call it after every micro-batch: it updates on the accumulation boundary, unless
  /// a gradient is non-finite on some rank or every micro-batch had weight 0.
  ///
  /// A parameter that has a gradient is updated even if you have frozen it since. An optimizer that
  /// got no gradient does nothing, and its schedule waits. If no parameter got one, it warns.
  ///
  /// It throws before the update if a hyperparameter is not finite, or if the ranks differ in their
  /// hyperparameters, groups, frozen parameters, weights or the decay of an `Ema`. Weights are also
  /// compared before `state_dict`, `get_parameter` and a save. A write to a frozen weight through
  /// `data()` or a pointer is found only within 100 updates.
  ///
  /// With `tessera.overlap_update`, an offloaded update goes on after it has returned. Operators
  /// and the engine's calls wait for what they need of it, and throw if it has failed.
  StepResult step();
  /// Collective. One update by an optimizer that evaluates the loss itself, such as LBFGS. Returns
  /// the mean loss of all ranks before the update.
  ///
  /// `closure` runs `forward` and `backward` for a whole window, and every rank runs it equally
  /// often. A `step()` inside it only ends a micro-batch. The engine zeroes the gradients before
  /// each run, and gives the optimizer the mean of the losses that `backward` got, with its
  /// gradient.
  ///
  /// The optimizer gets a closure if it is the engine's only one, and rank 0 runs it whole. With
  /// any other, `closure` runs once. If the optimizer ends at weights that are not finite, the
  /// update is skipped and its state is reset. An overflow under fp16 skips it too. The closure may
  /// not save, load or change the optimizer's state. If it throws after its first run, the weights
  /// are those of a trial, and the engine needs a checkpoint to go on.
  double step(const std::function<void()>& closure);
  /// Waits until an overlapped update has ended, and throws if it failed. Below stage 3, call it
  /// before you use a weight through its pointer or on another thread, or call NCCL yourself.
  void wait_for_update();

  /// Drops the gradients of the open accumulation window, and starts it afresh. Every rank must.
  void zero_grad();

  /// Whether the next `step` updates.
  bool is_gradient_accumulation_boundary() const;
  /// Makes the next `step` update, on however many micro-batches the window then holds.
  /// Call it before or after the `step` of the window's last micro-batch, and then call `step`.
  void close_accumulation_window();
  /// Overrides the count of micro-batches until it is called again; `std::nullopt` restores it.
  void set_gradient_accumulation_boundary(std::optional<bool> boundary);
  /// Between updates: changes the accumulation steps, or the micro-batch and with it the batch.
  void set_train_batch_size(int64_t size);
  void set_train_micro_batch_size(int64_t size);

  /// The main optimizer or a named one. Its groups' options are read at every update.
  ///
  /// Changes to its `state()` take effect before the engine next updates, saves or reads the state.
  /// Where the real state is sharded or on another rank, `state()` holds stand-ins, which are
  /// entries of the usual class without values.
  /// - You may erase, clear, insert or replace entries or their tensors, or use `torch::load`, on
  ///   every rank or on one. It is an error if one rank erases an entry that another inserts, or if
  ///   they give it different step counts. If they give it different tensors, one rank's are used.
  /// - Reading, editing or saving a stand-in's tensor throws, as does moving it to another entry.
  /// - In a fused optimizer, a stand-in's `step()` is the true count, and you may set it. In a
  ///   `PerTensorOptimizer` it is -1, and only the rank with the real entry can set it.
  /// - A `PerTensorOptimizer` gets stand-ins only on ranks that step some tensor, and only if its
  ///   entries are of one class with `clone` and `serialize`. Otherwise, erase on every rank.
  /// - Any other opaque optimizer has all its entries on rank 0, and none elsewhere.
  /// - A fused optimizer that the config built refuses `torch::load` and `torch::save`.
  std::shared_ptr<torch::optim::Optimizer> optimizer(const std::string& name = {}) const;
  /// Replaces that optimizer's scheduler, or with `{}` removes it. The engine steps it after each
  /// applied update.
  void set_scheduler(const SchedulerSource& scheduler, const std::string& name = {});
  /// Collective. Steps a `ReduceLROnPlateauScheduler` with the mean of the ranks' metrics.
  void step_scheduler(double metric, const std::string& name = {});
  /// Appends a group to that optimizer, moving its parameters out of the optimizer's other groups.
  /// `add_param_group` on your own optimizer works too.
  void add_parameter_group(const ParameterGroup& group, const std::string& name = {});
  /// Stops or resumes training the parameters that fit `patterns`. Their optimizer state is kept.
  void freeze(const std::vector<std::string>& patterns, const FreezeOptions& options = {});
  void unfreeze(const std::vector<std::string>& patterns);
  std::vector<ParameterInfo> parameter_table() const;

  /// Collective. Whole weights in fp32 or fp64, and rank 0's buffers, on the host under the model's
  /// names.
  StateDict state_dict(const StateDictOptions& options = {});
  /// Collective. One parameter's whole value in fp32 or fp64, on the host.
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
  /// State that the optimizer's constructor built is restored if each of its tensors was filled
  /// with one number; otherwise the call is refused. Neither this call nor the next reaches what an
  /// optimizer keeps outside `state()`.
  void reset_optimizer_state(const std::vector<std::string>& patterns);
  /// Collective. Gives the parameters that fit `patterns` rank 0's entries of `state`, named as by
  /// `get_optimizer_state`. Each has the parameter's shape, or is one number for all its elements.
  void set_optimizer_state(const std::vector<std::string>& patterns, const StateDict& state);
  /// Collective. Runs `fn` with the parameters that fit `patterns` whole, at any stage. Rank 0's
  /// edits to them persist on every rank.
  ///
  /// As in LibTorch, a view or a `data()` taken before `set_data` keeps the old values, so you can
  /// swap a weight out and back. At stage 3, make the first swap inside this call. Outside it, the
  /// view follows the weight, and swapping it back is an error.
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
  /// A load warns if a state or an `Ema` exists only in the engine or only in the checkpoint.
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
  /// Samples up to the last boundary, over all ranks. Each micro-batch counts at its configured
  /// size, even if it had fewer samples.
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

  class Impl;

  explicit Engine(std::shared_ptr<Impl> impl);
  Impl& impl() const;
  std::shared_ptr<EmaWeights> averages() const;
  void run_forward(const std::function<void()>& fn);
  at::Tensor as_input(const at::Tensor& input) const;

  template <class Input>
  decltype(auto) prepare(Input&& input) const {
    if constexpr (std::is_same_v<std::decay_t<Input>, at::Tensor>) {
      return as_input(input);
    } else if constexpr (std::is_same_v<std::decay_t<Input>, std::vector<at::Tensor>>) {
      std::vector<at::Tensor> moved(input);
      for (at::Tensor& tensor : moved) tensor = as_input(tensor);
      return moved;
    } else {
      return std::forward<Input>(input);
    }
  }

  std::shared_ptr<Impl> impl_;
};

}  // namespace tessera
