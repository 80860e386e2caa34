#include "engine/setup/trial_observer.h"

#include <ATen/DeviceAccelerator.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "offload/host/limits.h"

namespace tessera {
namespace {

int64_t peak_on(const MemoryReport& report, MemoryTier tier) {
  int64_t bytes = 0;
  for (const auto& kind : report.use) bytes += kind.at(static_cast<size_t>(tier)).peak_bytes;
  return bytes;
}

}  // namespace

void TrialObserver::note_plan(const Config& resolved, const config::ModelSize& model,
                              int64_t host_bytes, at::Device device, int ranks) const {
  trial_.report(monitor::TrialPlan{
      .ranks = ranks,
      .pid = getpid(),
      .accelerator = !device.is_cpu(),
      .model = model,
      .other_bytes = std::max<int64_t>(0, offload::resident_bytes() - host_bytes),
      .given_config = given_.to_json(),
      .resolved_config = resolved.to_json()});
}

void TrialObserver::note_input(const at::Tensor& input) {
  if (first_batch_done_ || !at::GradMode::is_enabled()) return;
  update_.first_batch_extent += static_cast<double>(input.numel());
}

void TrialObserver::note_backward(std::optional<double> weight) {
  if (!std::exchange(first_batch_done_, true) && update_.first_batch_extent == 0) {
    update_.first_batch_extent = weight.value_or(0);
  }
}

void TrialObserver::note_boundary(const monitor::StepMetrics& metrics,
                                  zero::ShardedModel& sharded) {
  const zero::Plan& plan = sharded.plan();
  const MemoryReport held = sharded.context().tracker().report();
  const Clock::time_point now = Clock::now();
  update_.applied = metrics.applied;
  update_.seconds = std::chrono::duration<double>(now - std::exchange(last_boundary_, now)).count();
  update_.samples = metrics.samples;
  // Only LibTorch's allocator knows of the activations.
  update_.device_bytes =
      plan.device.is_cuda()
          ? at::accelerator::getDeviceStats(plan.device.index()).reserved_bytes[0].peak
          : peak_on(held, MemoryTier::device);
  update_.host_bytes = offload::peak_resident_bytes();
  update_.nvme_bytes = peak_on(held, MemoryTier::nvme);
  update_.unit_numel = plan.unit_numel;
  trial_.report(update_);
}

}  // namespace tessera
