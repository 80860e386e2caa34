#pragma once

// What the manual's fragments take for granted. They are compiled and never run, so declarations
// are enough.

#include <tessera/tessera.h>
#include <torch/torch.h>

#include <iostream>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace manual {

using Batch = torch::data::Example<>;

struct Dataset : torch::data::Dataset<Dataset> {
  Batch get(size_t index) override;
  std::optional<size_t> size() const override;
};

struct Prelude {
  struct MyModel : torch::nn::Module {
    torch::Tensor forward(const torch::Tensor& x);
    torch::Tensor loss(const Batch& batch);

    torch::nn::Linear head{nullptr};
  };
  struct Logger {
    void warn(std::string_view line);
  };

  // Those of <mpi.h>, which a machine may lack.
  enum MpiType { MPI_BYTE };
  struct MpiCommunicator {};
  static int MPI_Bcast(void* data, int count, MpiType type, int root, MpiCommunicator ranks);

  static torch::Tensor loss(const torch::Tensor& data, const torch::Tensor& target);

  int argc;
  char** argv;
  std::shared_ptr<MyModel> model, block;
  tessera::Config config;
  tessera::EngineOptions options;
  tessera::Engine& engine;
  Dataset dataset, train_set, test_set;
  std::vector<Batch> batches;
  torch::Tensor x, order;
  int64_t steps;
  int rank, size;
  MpiCommunicator trainers;
  static inline Logger my_logger;
};

}  // namespace manual
