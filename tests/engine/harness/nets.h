#pragma once

#include <torch/torch.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace tessera::testing {

/// One rank's micro-batch. Its data depend on its place in the global batch alone.
struct Batch {
  at::Tensor normal(at::IntArrayRef sizes, int salt = 0) const;
  at::Tensor tokens(int64_t vocabulary, at::IntArrayRef sizes, int salt = 0) const;

  int64_t step = 0;
  int slot = 0;  ///< rank * accumulation + micro-step
  int rank = 0;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
};

/// In fp32 or wider.
at::Tensor mean_square(const at::Tensor& error);

struct Net : torch::nn::Module {
  virtual at::Tensor loss(const Batch& batch) = 0;
  /// Each parameter once, tied or not.
  std::vector<at::Tensor> distinct_parameters() const;
};

/// A `Model` with the same weights whenever it is built with the same seed.
template <class Model, class... Arguments>
std::shared_ptr<Model> seeded(uint64_t seed, const Arguments&... arguments) {
  torch::manual_seed(seed);
  return std::make_shared<Model>(arguments...);
}

/// Linear layers "0", "1", ... between these widths, with tanh.
struct Mlp : Net {
  explicit Mlp(const std::vector<int64_t>& widths = {7, 5, 13, 3});
  at::Tensor forward(at::Tensor x);
  at::Tensor loss(const Batch& batch) override;

  std::vector<torch::nn::Linear> layers;
  /// If set, replaces `forward` in the loss.
  std::function<at::Tensor(Mlp&, const at::Tensor&, const Batch&)> route;
};

/// Has tied, frozen, unused, scalar, empty, transposed and strided parameters, and one that is
/// larger than a transfer buffer.
struct Oddities : Net {
  Oddities();
  at::Tensor loss(const Batch& batch) override;

  torch::nn::Linear in{7, 97}, wide{97, 97}, frozen{97, 11}, unused{3, 5};
  at::Tensor tied, scalar, empty, transposed, strided;
};

/// Parameters "p0", "p1", ... of ones, whose gradients a test dictates.
struct Probe : torch::nn::Module {
  explicit Probe(const std::vector<int64_t>& sizes);
  /// Its gradients are these. An undefined one leaves that parameter unused.
  at::Tensor loss(const std::vector<at::Tensor>& gradients);

  std::vector<at::Tensor> weights;
};

}  // namespace tessera::testing
