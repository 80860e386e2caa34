#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "zero/parameter.h"

namespace tessera::zero {

/// Takes each gradient from autograd as it arrives, so that no parameter keeps one.
///
/// Between `backward` and `clear_placeholders`, `.grad()` is a *placeholder* without memory, so
/// that code which would clip or apply it fails with the remedy instead of doing nothing.
class GradientHooks {
 public:
  using Take = std::function<void(const Parameter&, const at::Tensor& gradient)>;

  /// `trains` tells whether a parameter is in an optimizer. The others' gradients are dropped.
  GradientHooks(const std::deque<Parameter>& parameters,
                std::function<bool(const Parameter&)> trains, Take take);
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;
  ~GradientHooks();

  /// Whether some engine has hooked this parameter.
  static bool is_hooked(const at::Tensor& parameter);

  /// Runs autograd. Gradients that reach another engine's parameters are dropped.
  void backward(const at::Tensor& loss, bool retain_graph);
  /// Throws, once, if the user has cleared a gradient or put one of their own on a parameter.
  void check_placeholders();
  void clear_placeholders();

 private:
  class Hook;
  struct Entry {
    at::Tensor placeholder;
    bool has_placeholder = false;
    std::optional<unsigned>
        remover;  ///< The hook that removes the placeholder before autograd adds to it.
  };

  void install();
  void arrive(const Parameter& parameter);

  const std::deque<Parameter>& parameters_;
  std::function<bool(const Parameter&)> trains_;
  Take take_;
  std::vector<Entry> entries_;
  bool running_ = false;
};

}  // namespace tessera::zero
