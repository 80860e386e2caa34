// The rates of the bus, the CPU and the disk.

#include <torch/torch.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "integrations/command/bench/probes.h"
#include "offload/compute.h"
#include "offload/host/limits.h"
#include "offload/host/swap_file.h"
#include "offload/pinning.h"
#include "offload/stream.h"

namespace tessera::bench {
namespace {

/// The most that the engine gives a swap file in one call.
constexpr int64_t kSwapCallBytes = 8 << 20;
/// Other `aio` values are suggested only if they save more than timings usually scatter.
constexpr double kWorthChanging = 0.9;

struct DiskTrial {
  double seconds() const { return read_seconds + write_seconds; }

  offload::SwapOptions options;
  std::string method = {};
  double read_seconds = 0;
  double write_seconds = 0;
};

DiskTrial try_disk(const World& world, const offload::SwapOptions& options,
                   std::span<std::byte> buffer, int64_t calls) {
  offload::SwapFile file(options);
  const int64_t size = std::ssize(buffer);
  const int64_t start = file.reserve(calls * size);
  DiskTrial trial{options, file.describe()};
  trial.write_seconds = median_seconds(world, [&] {
    for (int64_t i = 0; i < calls; ++i) file.write(start + i * size, buffer);
  });
  trial.read_seconds = median_seconds(world, [&] {
    for (int64_t i = 0; i < calls; ++i) file.read(start + i * size, buffer);
  });
  return trial;
}

Json disk_figures(const DiskTrial& trial, int64_t bytes) {
  return {{"aio",
           {{"block_size", trial.options.block_bytes},
            {"queue_depth", trial.options.queue_depth},
            {"intra_op_parallelism", trial.options.threads}}},
          {"read_bytes_per_second", bytes / trial.read_seconds},
          {"write_bytes_per_second", bytes / trial.write_seconds}};
}

}  // namespace

double median_seconds(const World& world, const std::function<void()>& work) {
  work();
  std::array<double, 3> seconds{};
  for (double& each : seconds) {
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    each = world.all_reduce(taken.count(), ReduceOp::max);
  }
  std::ranges::sort(seconds);
  return seconds[1];
}

Json probe_bus(const World& world, at::Device gpu, int64_t bytes) {
  const at::Tensor on_gpu = at::zeros({bytes}, at::dtype(at::kByte).device(gpu));
  const auto rate = [&](const at::Tensor& to, const at::Tensor& from) {
    return bytes / median_seconds(world, [&] {
             to.copy_(from, /*non_blocking=*/true);
             offload::Event::now(gpu).wait();
           });
  };
  const auto both_ways = [&](const at::Tensor& host) {
    return Json{{"to_device_bytes_per_second", rate(on_gpu, host)},
                {"to_host_bytes_per_second", rate(host, on_gpu)}};
  };
  offload::PinnedPages pages(bytes, gpu);
  const bool locked = world.all_reduce(pages.locked() ? 1 : 0, ReduceOp::min) == 1;
  return {{"pinned", locked ? both_ways(at::from_blob(pages.data(), {bytes}, at::kByte)) : Json()},
          {"pageable", both_ways(at::zeros({bytes}, at::kByte))}};
}

Json probe_update(const World& world, int64_t numel) {
  const int threads = std::max(1, offload::usable_cores() / world.local_size());
  const offload::TensorUpdate job{.rule = kernels::Adam{},
                                  .gradient = at::ones({numel}),
                                  .master = at::ones({numel}),
                                  .state = {at::zeros({numel}), at::zeros({numel})}};
  const double seconds = median_seconds(world, [&] { offload::update({&job, 1}, threads); });
  return {{"threads", threads}, {"parameters_per_second", numel / seconds}};
}

Json probe_disk(const World& world, const OffloadPlan& plan, int64_t bytes) {
  const offload::Pages pages(std::min(bytes, kSwapCallBytes));
  // Some drives and virtual disks take a short cut for zeros.
  at::from_blob(pages.data(), {pages.size() / 8}, at::kLong).random_();
  const std::span buffer(pages.data(), pages.size());
  const int64_t calls = std::max<int64_t>(1, bytes / pages.size());

  const config::AioSettings& aio = plan.zero.aio;
  offload::SwapOptions options{.folder = plan.nvme_path,
                               .block_bytes = aio.block_size,
                               .queue_depth = static_cast<int>(aio.queue_depth),
                               .threads = static_cast<int>(aio.intra_op_parallelism),
                               .single_submit = aio.single_submit,
                               .overlap_events = aio.overlap_events};
  const DiskTrial configured = try_disk(world, options, buffer, calls);
  DiskTrial best = configured;
  for (const int64_t block_bytes : {1 << 17, 1 << 20, 1 << 22}) {
    for (const auto& [depth, threads] : {std::pair(8, 1), std::pair(32, 1), std::pair(8, 4)}) {
      options.block_bytes = block_bytes;
      options.queue_depth = depth;
      options.threads = threads;
      const DiskTrial trial = try_disk(world, options, buffer, calls);
      if (trial.seconds() < std::min(best.seconds(), kWorthChanging * configured.seconds())) {
        best = trial;
      }
    }
  }
  return {{"path", plan.nvme_path},
          {"method", configured.method},
          {"configured", disk_figures(configured, calls * pages.size())},
          {"best", disk_figures(best, calls * pages.size())}};
}

}  // namespace tessera::bench
