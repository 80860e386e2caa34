#include "zero/comm/backends/nccl_watchdog.h"

#include <c10/core/DeviceGuard.h>

#include <exception>
#include <utility>

#include "offload/cuda_runtime.h"

namespace tessera::zero {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(100);
/// A send's kernel ends once the last bytes are with NCCL's threads, which need a moment more to
/// put them on the network.
constexpr std::chrono::milliseconds kLinger(250);

}  // namespace

NcclWatchdog::NcclWatchdog(std::shared_ptr<NcclCommunicator> communicator, HostTransport& transport,
                           at::Device device)
    : transport_(transport), device_(device), communicator_(std::move(communicator)) {
  transport.on_abort([weak = std::weak_ptr(communicator_)] {
    if (const auto alive = weak.lock()) alive->abort();
  });
  thread_ = std::thread([this] { watch(); });
}

void NcclWatchdog::note_launch() {
  offload::Event done = offload::Event::now(device_);
  const std::lock_guard lock(mutex_);
  if (under_way_.empty()) progress_ = Clock::now();
  under_way_.push_back(std::move(done));
}

void NcclWatchdog::close() noexcept {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  closing_ = true;
  const Clock::time_point idle_since = under_way_.empty() ? progress_ : Clock::now();
  lock.unlock();
  wake_.notify_one();
  thread_.join();
  std::this_thread::sleep_until(idle_since + kLinger);
  communicator_->abort();
}

std::optional<NcclWatchdog::Clock::duration> NcclWatchdog::delay() {
  for (std::unique_lock lock(mutex_); !under_way_.empty(); under_way_.pop_front()) {
    const offload::Event oldest = under_way_.front();
    const Clock::duration waited = Clock::now() - progress_;
    lock.unlock();
    if (!oldest.passed()) return waited;
    lock.lock();
    progress_ = Clock::now();
  }
  return {};
}

std::optional<std::string> NcclWatchdog::wait_for_trouble() {
  const c10::DeviceGuard on_device(device_);  // See Note [The device of a thread].
  offload::ignore_other_threads_captures();
  while (true) {
    if (std::unique_lock lock(mutex_);
        wake_.wait_for(lock, kWatchInterval, [this] { return closing_; })) {
      return {};
    }
    const std::optional<Clock::duration> waited = delay();
    if (!waited) continue;
    if (const auto failure = communicator_->failure()) {
      return c10::str("rank ", transport_.rank(),
                      " lost a rank over NCCL; see the others' output (", *failure, ")");
    }
    if (*waited > transport_.timeout()) {
      return c10::str("rank ", transport_.rank(), " waited ",
                      std::chrono::duration<double>(transport_.timeout()).count(),
                      " s for an exchange over NCCL, so another rank has ended or stalled");
    }
  }
}

void NcclWatchdog::watch() noexcept {
  try {
    const std::optional<std::string> trouble = wait_for_trouble();
    if (!trouble) return;
    // A program that makes no further collective call would not learn of it.
    TORCH_WARN("tessera: ", *trouble, ". The weights on its GPU are undefined.");
    transport_.abort(*trouble, /*timed_out=*/true);
  } catch (const c10::Error& error) {
    transport_.abort(
        c10::str("rank ", transport_.rank(), "'s GPU failed: ", error.what_without_backtrace()));
  } catch (const std::exception& error) {
    transport_.abort(c10::str("rank ", transport_.rank(), "'s GPU failed: ", error.what()));
  }
}

}  // namespace tessera::zero
