#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/stack.h>

#include <concepts>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "tessera/engine.h"
#include "tessera/error.h"

namespace tessera {

/// Something measured on one batch, and how to combine it over batches and ranks.
struct Metric {
  double value = 0;
  ReduceOp op = ReduceOp::mean;
  /// What `value` is a mean over. By default the same as the loss.
  std::optional<double> weight = {};
};

/// What a model made of one batch.
struct Score {
  at::Tensor loss;  ///< A mean.
  /// What it is a mean over, such as tokens. By default the batch's samples. 0 drops the batch.
  std::optional<double> weight = {};
  std::map<std::string, Metric> metrics = {};
};

/// Data, with the function that scores a batch of it. That function runs inside `Engine::forward`,
/// and returns the loss or a `Score`.
class Task {
 public:
  using Indices = std::vector<size_t>;
  /// Samples that have been fetched. Call it once to score them.
  using Batch = std::function<Score(Engine&)>;

  /// Takes a LibTorch dataset that has a size. Where its examples are tensors, `score` gets them
  /// stacked, as (data, target) or as one `Example`: on the engine's device, with floating-point
  /// data in its dtype and floating-point targets in fp32, or in fp64 for such a model. A batch of
  /// another type comes as it is.
  ///
  /// Targets stay in fp32 because bf16 would move one near 1000 by up to 2. Under a `Trainer`,
  /// LibTorch's losses take a 16-bit output with an fp32 target and return fp32. Cast a target that
  /// also goes into the model with `target.to(data.dtype())`. A dataset of single tensors counts as
  /// data, so keep targets out of it.
  template <class Dataset, class Fn>
  requires(!std::integral<Dataset>) Task(Dataset dataset, Fn score) {
    const std::optional<size_t> size = dataset.size();
    if (!size) throw UsageError("Task: the dataset has no size; drive the engine with its loader");
    size_ = *size;
    fetch_ = [data = std::make_shared<Dataset>(std::move(dataset)),
              fn = std::make_shared<Fn>(std::move(score))](const Indices& indices) -> Batch {
      auto batch = collate(data->get_batch(indices));
      return [fn, held = std::make_shared<decltype(batch)>(std::move(batch))](Engine& engine) {
        return run_on(engine, *fn, std::move(*held));
      };
    };
  }

  /// Takes `size` samples that `score` fetches itself, given their indices and the engine's device.
  /// Move them there with `Engine::to_device`, for which the host does not wait.
  template <class Fn>
  Task(size_t size, Fn score) : size_(size) {
    fetch_ = [fn = std::make_shared<Fn>(std::move(score))](const Indices& indices) -> Batch {
      return [fn, indices](Engine& engine) {
        return Score{engine.forward(*fn, indices, engine.device())};
      };
    };
  }

  size_t size() const { return size_; }
  /// Reads and stacks a dataset's samples. It may run on another thread than the result does.
  Batch fetch(const Indices& indices) const { return fetch_(indices); }
  /// Collective at stage 3.
  Score run(Engine& engine, const Indices& indices) const { return fetch(indices)(engine); }

 private:
  template <class Fn, class Samples>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the function may take it by reference.
  static Score run_on(Engine& engine, Fn& fn, Samples batch) {
    const auto cast = [](const at::Tensor& tensor, at::ScalarType dtype) {
      return tensor.defined() && tensor.is_floating_point() ? tensor.to(dtype) : tensor;
    };
    if constexpr (requires { cast(batch.data, {}), cast(batch.target, {}); }) {
      // Not an input of `forward`, which may round those to 16 bits.
      at::Tensor target =
          engine.to_device(cast(batch.target, c10::promoteTypes(engine.dtype(), at::kFloat)));
      const auto call = [&](const at::Tensor& data) {
        if constexpr (std::is_invocable_v<Fn&, at::Tensor&, at::Tensor&>) {
          return fn(batch.data = data, batch.target = target);
        } else {
          batch.data = data;
          batch.target = target;
          return fn(batch);
        }
      };
      return Score{engine.forward(call, cast(batch.data, engine.dtype()))};
    } else if constexpr (std::is_convertible_v<Samples&, const at::Tensor&>) {
      return Score{engine.forward(fn, cast(batch, engine.dtype()))};
    } else {
      return Score{engine.forward(fn, batch)};
    }
  }

  /// Stacks a list of examples that are tensors, and leaves anything else as it is.
  template <class Samples>
  static auto collate(Samples samples) {
    if constexpr (requires { samples.front().data.is_floating_point(); }) {
      using Example = typename Samples::value_type;
      const auto stacked = [&](at::Tensor Example::*field) {
        std::vector<at::Tensor> rows;
        rows.reserve(samples.size());
        for (const Example& example : samples) rows.push_back(example.*field);
        return at::stack(rows);
      };
      if constexpr (requires { samples.front().target.is_floating_point(); }) {
        return Example(stacked(&Example::data), stacked(&Example::target));
      } else if constexpr (requires { samples.front().target; }) {
        return samples;
      } else {
        return stacked(&Example::data);
      }
    } else {
      return samples;
    }
  }

  size_t size_ = 0;
  std::function<Batch(const Indices&)> fetch_;
};

}  // namespace tessera
