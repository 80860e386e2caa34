#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "tessera/export.h"

namespace tessera {

struct CheckpointOptions {
  /// Keeps the inputs in host memory until backward needs them.
  bool inputs_on_host = false;
};

namespace detail {

using Tensors = std::vector<at::Tensor>;
TESSERA_API void checkpoint(const CheckpointOptions& options, const Tensors& inputs,
                            const std::function<void(const Tensors&)>& first_run,
                            std::function<void(const Tensors&)> rerun);

template <class Fn, size_t... I>
auto call_with(Fn& fn, [[maybe_unused]] const Tensors& inputs, std::index_sequence<I...> /*all*/) {
  return fn(inputs[I]...);
}

}  // namespace detail

/// Returns `fn(inputs...)`, but keeps none of its activations: backward runs `fn` again, with the
/// same random numbers and autocast state. `fn` is copied, and what it refers to must live until
/// then. It may nest, use any parameter, and return any value.
///
/// The second run leaves the running statistics of BatchNorm and InstanceNorm as they were; other
/// side effects happen twice. Backward throws `UsageError` if an input or a weight was changed in
/// place since, or if `fn` does different work.
template <class Fn, class... Inputs>
auto checkpoint(const CheckpointOptions& options, Fn fn, const Inputs&... inputs) {
  constexpr auto kAll = std::index_sequence_for<Inputs...>();
  std::optional<std::decay_t<decltype(fn(inputs...))>> result;
  detail::checkpoint(
      options, {inputs...},
      [&](const detail::Tensors& given) { result.emplace(detail::call_with(fn, given, kAll)); },
      [fn, kAll](const detail::Tensors& given) mutable { detail::call_with(fn, given, kAll); });
  return std::move(*result);
}

template <class Fn, class... Inputs>
requires(!std::is_same_v<Fn, CheckpointOptions>) auto checkpoint(Fn fn, const Inputs&... inputs) {
  return tessera::checkpoint(CheckpointOptions{}, std::move(fn), inputs...);
}

}  // namespace tessera
