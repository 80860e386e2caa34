#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "integrations/models/specs.h"

// The parts that the architectures share.
namespace tessera::models {

at::Tensor activate(Activation activation, const at::Tensor& x);

torch::nn::Embedding make_embedding(int64_t count, int64_t width, double deviation,
                                    std::optional<int64_t> padding_token = {});

/// A linear layer that can take a low-rank adapter.
class Projection : public torch::nn::Module {
 public:
  /// The shape of the weight. GPT-2 has the second.
  enum class Layout { out_in, in_out };

  struct Options {
    int64_t in = 0;
    int64_t out = 0;
    bool bias = false;
    Layout layout = Layout::out_in;
    double deviation = 0;
  };

  static constexpr const char* kDown = "lora_A";
  static constexpr const char* kUp = "lora_B";

  explicit Projection(const Options& options);

  /// Of `x` [batch, time, in].
  at::Tensor forward(const at::Tensor& x) const;

  /// At first it changes nothing.
  void add_adapter(const AdapterShape& shape);
  const std::optional<AdapterShape>& adapter() const { return adapter_; }
  /// An input [rows, n] and a weight [out, n] whose product is the result for `rows` [rows, in].
  /// Only for a layer of the first layout, without a bias.
  std::pair<at::Tensor, at::Tensor> as_one_product(const at::Tensor& rows) const;
  /// Adds to `weight` what the adapter does. All three are whole copies of the parameters.
  void merge(const at::Tensor& weight, const at::Tensor& down, const at::Tensor& up) const;

 private:
  at::Tensor lowered(const at::Tensor& rows) const;

  Options options_;
  at::Tensor weight_, bias_, down_, up_;
  std::optional<AdapterShape> adapter_;
};

/// All below `root`, by name.
std::map<std::string, Projection*> projections_of(const torch::nn::Module& root);

}  // namespace tessera::models
