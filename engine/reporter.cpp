#include "engine/reporter.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "engine/core.h"
#include "engine/files/file.h"
#include "engine/files/text.h"
#include "engine/trial.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera {
namespace {

int64_t peak_on(const MemoryReport& report, MemoryTier tier) {
  int64_t bytes = 0;
  for (const auto& kind : report.use) bytes += kind.at(static_cast<size_t>(tier)).peak_bytes;
  return bytes;
}

/// What tells the curves of a further optimizer from the main one's.
std::string suffix_of(const optim::Managed& managed) {
  return managed.name().empty() ? "" : "_" + managed.name();
}

}  // namespace

Config Reporter::begin(const Config& config) {
  if (!in_trial()) return config;
  given_config_ = config.to_json();
  return trial_.emplace(core_.ranks.rank(), core_.log).apply(config);
}

void Reporter::open(const std::vector<std::shared_ptr<Monitor>>& own) {
  const config::MonitorSettings& settings = core_.settings().monitors;
  if (core_.ranks.rank() == 0 && !trial_) {
    monitors_ = monitor::Monitors(settings, own, core_.log, core_.lineage.writer);
  }
  // The other ranks may have been given no monitors, and owe their losses all the same.
  const bool monitored =
      !core_.sequencer().meet("the monitors", monitors_.empty() ? "" : "some")[0].empty();
  wants_loss_ = monitored || settings.steps_per_print > 0;
  timing_ = settings.wall_clock_breakdown;
}

void Reporter::note_plan(const config::ModelSize& model, at::Device device, int64_t host_bytes) {
  if (!trial_) return;
  trial_->report(monitor::TrialPlan{
      .ranks = core_.ranks.size(),
      .pid = getpid(),
      .accelerator = !device.is_cpu(),
      .model = model,
      .other_bytes = std::max<int64_t>(0, offload::resident_bytes() - host_bytes),
      .given_config = given_config_,
      .resolved_config = core_.resolved.config.to_json()});
}

void Reporter::measure(Phase phase, const std::function<void()>& work) {
  const auto now = [&] {
    offload::Fence::now(core_.shards->plan().device).wait();
    return Clock::now();
  };
  ++depth_;
  const auto leave = c10::make_scope_exit([&] { --depth_; });
  const Clock::time_point start = now();
  work();
  milliseconds_.at(static_cast<size_t>(phase)) +=
      std::chrono::duration<double, std::milli>(now() - start).count();
}

void Reporter::note_input(const at::Tensor& input) {
  if (!trial_ || first_batch_done_ || !at::GradMode::is_enabled()) return;
  update_.first_batch_extent += static_cast<double>(input.numel());
}

void Reporter::note_loss(const at::Tensor& loss, const Weight& weight) {
  if (!std::exchange(first_batch_done_, true) && update_.first_batch_extent == 0 &&
      !weight.implied) {
    update_.first_batch_extent = weight.factor;
  }
  if (!wants_loss_ || weight.factor == 0) return;
  // A copy, since users reduce their loss in place. Reading it now would wait for the device.
  losses_.emplace_back(loss.detach().clone(), weight.factor);
  loss_weight_ += weight.counted;
}

LossSum Reporter::loss() const {
  LossSum sum{.weight = loss_weight_};
  for (const auto& [loss, factor] : losses_) sum.weighted += factor * loss.item<double>();
  return sum;
}

void Reporter::drop_loss() {
  losses_.clear();
  loss_weight_ = 0;
}

void Reporter::after_update(const LossSum& loss, int64_t samples) {
  if (trial_) report_to_tuner(samples);
  const double mean = loss.weight > 0 ? loss.weighted / loss.weight : NAN;
  const int64_t every = core_.settings().monitors.steps_per_print;
  if (every > 0 && core_.counters.global_steps % every == 0) print_progress(mean);
  std::vector<Measurement> measurements;
  if (!monitors_.empty()) {
    if (loss.weight > 0) add(measurements, "train_loss", mean);
    add_optimizers(measurements);
    const config::PrecisionSettings& precision = core_.settings().precision;
    if (precision.weights == config::Dtype::fp16 || precision.loss_scale.dynamic) {
      add(measurements, "loss_scale", core_.scaler->state.scale);
    }
  }
  if (timing_) add_times(measurements);
  monitors_.write(measurements);
}

void Reporter::after_load(const checkpoints::Lineage& checkpoint, bool branches) {
  monitors_.resume_from(
      {core_.counters.global_samples, checkpoint.writer, checkpoint.number(), branches});
}

void Reporter::record(const std::string& name, double value) {
  if (name.empty() || !files::is_utf8(name)) {
    throw UsageError("Engine::record: the name " + files::excerpt(name) +
                     " is empty or not UTF-8; give one like \"Eval/loss\"");
  }
  const Measurement one{name, value, core_.counters.global_samples, core_.counters.global_steps};
  monitors_.write({&one, 1});
}

void Reporter::print_progress(double loss) const {
  std::ostringstream line;
  line << "step=" << core_.counters.global_steps << ", skipped=" << core_.counters.skipped_steps
       << ", loss=" << loss;
  for (optim::Managed& managed : core_.optimizers->all()) {
    const auto list = [&](const char* label, const auto& read) {
      line << ", " << label << suffix_of(managed) << "=[";
      const char* separator = "";
      for (const auto& group : managed.object()->param_groups()) {
        line << std::exchange(separator, ", ") << read(group.options()).value_or(NAN);
      }
      line << ']';
    };
    list("lr", optim::rate_of);
    list("mom", optim::momentum_of);
  }
  core_.log(LogLevel::info, line.str());
}

void Reporter::add(std::vector<Measurement>& to, const std::string& name, double value) const {
  to.push_back(
      {"Train/Samples/" + name, value, core_.counters.global_samples, core_.counters.global_steps});
}

void Reporter::add_optimizers(std::vector<Measurement>& to) const {
  for (optim::Managed& managed : core_.optimizers->all()) {
    const auto& groups = managed.object()->param_groups();
    const auto rate = groups.empty() ? std::nullopt : optim::rate_of(groups.front().options());
    if (rate) add(to, "lr" + suffix_of(managed), *rate);
    add(to, "grad_norm" + suffix_of(managed), managed.norm);
  }
}

void Reporter::add_times(std::vector<Measurement>& to) {
  const auto [forward, backward, autograd, step] = std::exchange(milliseconds_, {});
  std::ostringstream line;
  line << "time (ms)" << std::fixed << std::setprecision(2);
  const auto put = [&](const char* label, const std::string& name, double milliseconds) {
    line << " | " << label << ": " << milliseconds;
    add(to, "elapsed_time_ms_" + name, milliseconds);
  };
  put("fwd", "forward", forward);
  put("bwd", "backward", backward);
  put("bwd_inner", "backward_inner", autograd);
  put("bwd_allreduce", "backward_allreduce", backward - autograd);
  put("step", "step", step);
  core_.log(LogLevel::info, line.str());
}

void Reporter::report_to_tuner(int64_t samples) {
  const zero::Plan& plan = core_.shards->plan();
  const MemoryReport held = core_.store->ledger().report();
  const Clock::time_point now = Clock::now();
  update_.applied = core_.counters.last_applied;
  update_.seconds = std::chrono::duration<double>(now - std::exchange(last_boundary_, now)).count();
  update_.samples = samples;
  // Only LibTorch's allocator knows of the activations.
  update_.device_bytes =
      plan.device.is_cuda()
          ? at::accelerator::getDeviceStats(plan.device.index()).reserved_bytes[0].peak
          : peak_on(held, MemoryTier::device);
  update_.host_bytes = offload::peak_resident_bytes();
  update_.nvme_bytes = peak_on(held, MemoryTier::nvme);
  update_.unit_numel = plan.unit_numel;
  trial_->report(update_);
}

}  // namespace tessera
