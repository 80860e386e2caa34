// Each rank's peak resident memory, construction included, against the plan's bytes per parameter.

#include <malloc.h>

#include "offload/cpu_caching_allocator.h"
#include "offload/host/limits.h"
#include "tests/benchmarks/job.h"

namespace tessera::bench {
namespace {

double heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd +
                             offload::CpuCachingAllocator::live_bytes());
}

bool measure(const std::string& gpt, int stage) {
  const World world = World::from_environment();
  // The idle process has run a tiny model, so that LibTorch's code is resident.
  Job("gpt:layers=1,width=64,heads=2", stage).train(1);
  const auto idle = static_cast<double>(offload::resident_bytes());
  const auto peak = [&] {
    return world.all_reduce(static_cast<double>(offload::peak_resident_bytes()) - idle,
                            ReduceOp::max);
  };

  // With accumulation, stage 1 holds whole gradients, as its plan says.
  Job job(gpt, stage, /*accumulation=*/2);
  const double before = heap_bytes();
  at::Tensor loss = job.forward();
  const double activations = heap_bytes() - before;
  loss.reset();
  const double early = peak();
  job.train(3);
  const double resident = peak();

  const auto parameters = static_cast<double>(job.spec.parameter_count());
  const auto share = [&](int sharded_from) {
    return stage >= sharded_from ? 1.0 / world.size() : 1.0;
  };
  const double planned = parameters * (8 * share(1) + 4 * share(2) + 4 * share(3));
  const MemoryReport memory = job.engine.memory();
  const double buffers =
      world.all_reduce(static_cast<double>(memory.of(MemoryKind::buffers).peak_bytes +
                                           memory.of(MemoryKind::gathered_weights).peak_bytes),
                       ReduceOp::max);
  if (world.rank() == 0) {
    std::printf(
        "stage %d, %d ranks, %.0fM parameters: %.0f MiB resident, %.0f planned, %.0f of buffers, "
        "%.0f of activations\n",
        stage, world.size(), parameters / 1e6, resident / kMiB, planned / kMiB, buffers / kMiB,
        activations / kMiB);
  }
  bool holds = report(world, "resident / (planned + buffers + activations)",
                      resident / (planned + buffers + activations), "<=", 1.1);
  holds &= report(world, "buffers / unsharded state", buffers / (16 * parameters), "<=", 0.1);
  if (stage == 3) {
    holds &= report(world, "peak up to the first backward / whole fp32 weights",
                    early / (4 * parameters), "<=", 0.4);
  }
  return holds;
}

/// The gradients come from a sum of the weights, since a CPU may take minutes for a pass in bf16.
bool measure_compact_state(const std::string& gpt) {
  const auto train = [](const std::string& shape) {
    auto job = std::make_unique<Job>(
        shape, 2, 1,
        std::vector<std::string>{"bf16.enabled=true", "data_types.grad_accum_dtype=bf16",
                                 "tessera.master_bits=24", "tessera.moment_bits=8",
                                 "tessera.recycle_memory=false"});
    for (int step = 0; step < 3; ++step) {
      job->engine.backward(job->engine.forward([&] {
        at::Tensor sum = at::zeros({});
        for (const at::Tensor& each : job->model->parameters()) sum = sum + each.sum();
        return sum;
      }));
      job->engine.step();
    }
    malloc_trim(0);
    return job;
  };
  train("gpt:layers=1,width=64,heads=2");
  const int64_t idle = offload::resident_bytes();
  const auto job = train(gpt);
  const auto parameters = static_cast<double>(job->spec.parameter_count());
  int64_t counted = 0;
  for (const MemoryKind kind : {MemoryKind::weights, MemoryKind::gradients, MemoryKind::masters,
                                MemoryKind::optimizer_state}) {
    counted += job->engine.memory().of(kind).peak_bytes;
  }
  std::printf("24-bit masters and 8-bit moments, 1 rank, %.0fM parameters:\n", parameters / 1e6);
  const auto holds = [&](const char* what, int64_t bytes) {
    return report(job->engine.world(), what, static_cast<double>(bytes) / parameters, "<=", 7.3);
  };
  const bool is_counted_well = holds("bytes of weights, gradients and state / parameter", counted);
  return holds("resident bytes between steps / parameter", offload::resident_bytes() - idle) &&
         is_counted_well;
}

}  // namespace
}  // namespace tessera::bench

int main(int argc, char** argv) {
  using namespace tessera::bench;
  if (is_rank() && argc == 3) return measure(argv[1], std::stoi(argv[2])) ? 0 : 1;
  if (is_rank() && argc == 2) return measure_compact_state(argv[1]) ? 0 : 1;
  bool holds = run_ranks(1, {"gpt:layers=10,width=896,heads=14,vocab=8192"});
  for (const char* stage : {"0", "1", "2"}) {
    holds &= run_ranks(2, {"gpt:layers=10,width=896,heads=14,vocab=8192", stage});
  }
  holds &= run_ranks(4, {"gpt:layers=23,width=1024,heads=16,vocab=12288", "3"});
  return holds ? 0 : 1;
}
