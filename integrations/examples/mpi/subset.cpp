// An MPI application in which rank 0 simulates, and only the others train on what it produces:
//
//   mpirun -n 3 example_mpi_subset

#include <mpi.h>
#include <tessera/tessera.h>
#include <torch/torch.h>

#include <cstdio>

namespace {

constexpr int kSteps = 20;
constexpr int kSamples = 48;
constexpr int kInputs = 4;

/// Every rank gets the simulator's next samples: rows of inputs, and then their result.
torch::Tensor next_samples(bool simulating) {
  torch::Tensor samples = torch::empty({kSamples, kInputs + 1});
  if (simulating) {
    const torch::Tensor inputs = torch::randn({kSamples, kInputs});
    samples = torch::cat({inputs, inputs.sin().sum(1, true)}, 1);
  }
  MPI_Bcast(samples.data_ptr(), static_cast<int>(samples.numel()), MPI_FLOAT, 0, MPI_COMM_WORLD);
  return samples;
}

tessera::World world_of(MPI_Comm communicator) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  return tessera::World::from_broadcast(rank, size, [&](void* data, size_t bytes) {
    MPI_Bcast(data, static_cast<int>(bytes), MPI_BYTE, 0, communicator);
  });
}

void train(const tessera::World& world) {
  torch::nn::Sequential model(torch::nn::Linear(kInputs, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 1));
  const auto config = tessera::Config::from_string(R"({
    "train_batch_size": 48,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2}
  })");
  auto engine = tessera::Engine::initialize(model, config, {.world = world});
  const auto error = [&](const torch::Tensor& rows) {
    return torch::mse_loss(model->forward(rows.slice(1, 0, kInputs)), rows.slice(1, kInputs));
  };
  for (int step = 1; step <= kSteps; ++step) {
    const torch::Tensor own = next_samples(false).chunk(world.size())[world.rank()];
    const torch::Tensor loss = engine.forward(error, own);
    engine.backward(loss);
    engine.step();
    const double mean = world.all_reduce(loss.item<double>(), tessera::ReduceOp::mean);
    if (world.rank() == 0) std::printf("step %d loss %.8f\n", step, mean);
  }
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);  // tessera's threads call no MPI.
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm trainers = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank == 0 ? MPI_UNDEFINED : 0, rank, &trainers);

  torch::manual_seed(0);
  if (trainers == MPI_COMM_NULL) {
    for (int step = 1; step <= kSteps; ++step) next_samples(true);
  } else {
    train(world_of(trainers));
    MPI_Comm_free(&trainers);
  }
  MPI_Finalize();
}
