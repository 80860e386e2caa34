#include "zero/comm/nccl_link.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "offload/cuda_runtime.h"
#include "tessera/error.h"
#include "zero/comm/nccl_communicator.h"

namespace tessera::zero {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(100);
/// A send's kernel ends once the last bytes are with NCCL's threads, which need a moment more to
/// put them on the network.
constexpr std::chrono::milliseconds kLinger(250);

/// As bytes, since NCCL lacks some dtypes.
std::vector<NcclCommunicator::Message> messages_of(PerRank tensors, int rank, at::Device device) {
  std::vector<NcclCommunicator::Message> messages;
  for (int peer = 0; peer < std::ssize(tensors); ++peer) {
    const at::Tensor& tensor = tensors[peer];
    if (peer == rank || !tensor.defined() || tensor.numel() == 0) continue;
    if (tensor.device() != device || !tensor.is_contiguous()) {
      throw Error(c10::str("exchange: the tensor for rank ", peer, ", which is on ",
                           tensor.device(), ", must be contiguous and on ", device));
    }
    messages.push_back({peer, tensor.data_ptr(), tensor.nbytes()});
  }
  return messages;
}

std::unique_ptr<NcclLink> start_nccl(Mesh& mesh, at::Device device, int tag) {
  const at::TensorOptions bytes = at::dtype(at::kByte).device(device);
  const std::vector<at::Tensor> greetings(mesh.size(), at::zeros({1}, bytes));
  const std::vector<at::Tensor> answers = at::empty({mesh.size(), 1}, bytes).unbind();
  // NCCL connects without a time-out, so first see that every rank has come and can use its GPU.
  std::string offer;
  if (!NcclCommunicator::obstacle()) offer = mesh.rank() == 0 ? NcclCommunicator::new_id() : "yes";
  const std::vector<std::string> offers = mesh.share(offer, tag);
  if (std::ranges::count(offers, "") > 0) return nullptr;
  auto link = std::make_unique<NcclLink>(mesh, device, offers[0]);
  // It links two ranks, and takes the memory for that, when they first exchange.
  link->exchange(greetings, answers);
  offload::Fence::now(device).wait();
  mesh.require_connection();
  return link;
}

}  // namespace

std::unique_ptr<NcclLink> NcclLink::connect(Mesh& mesh, at::Device device, int tag) {
  const auto give_up = [&](const char* cause) {
    const std::string reason = c10::str("rank ", mesh.rank(), " could not start NCCL on ", device,
                                        "; NCCL_DEBUG=INFO shows more (", cause, ")");
    mesh.sever(reason);
    return PeerError(reason);
  };
  try {
    return start_nccl(mesh, device, tag);
  } catch (const PeerError&) {
    throw;
  } catch (const c10::Error& error) {
    throw give_up(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw give_up(error.what());
  }
}

NcclLink::NcclLink(Mesh& mesh, at::Device device, const std::string& id)
    : mesh_(mesh),
      device_(device),
      communicator_(std::make_shared<NcclCommunicator>(id, mesh.rank(), mesh.size(), device)) {
  mesh.on_sever([weak = std::weak_ptr(communicator_)] {
    if (const auto alive = weak.lock()) alive->abort();
  });
  watcher_ = std::thread([this] { watch(); });
}

void NcclLink::exchange(PerRank sends, PerRank receives) {
  const auto outgoing = messages_of(sends, mesh_.rank(), device_);
  const auto incoming = messages_of(receives, mesh_.rank(), device_);
  if (outgoing.empty() && incoming.empty()) return;
  try {
    communicator_->exchange(outgoing, incoming);
  } catch (const Error&) {
    mesh_.require_connection();  // If that has ended NCCL, it is the better reason.
    throw;
  }
  offload::Fence done = offload::Fence::now(device_);
  const std::lock_guard lock(mutex_);
  if (under_way_.empty()) progress_ = Clock::now();
  under_way_.push_back(std::move(done));
}

void NcclLink::close() noexcept {
  if (!watcher_.joinable()) return;
  std::unique_lock lock(mutex_);
  closing_ = true;
  const Clock::time_point idle_since = under_way_.empty() ? progress_ : Clock::now();
  lock.unlock();
  wake_.notify_one();
  watcher_.join();
  std::this_thread::sleep_until(idle_since + kLinger);
  communicator_->abort();
}

std::optional<NcclLink::Clock::duration> NcclLink::delay() {
  for (std::unique_lock lock(mutex_); !under_way_.empty(); under_way_.pop_front()) {
    const offload::Fence oldest = under_way_.front();
    const Clock::duration waited = Clock::now() - progress_;
    lock.unlock();
    if (!oldest.passed()) return waited;
    lock.lock();
    progress_ = Clock::now();
  }
  return {};
}

std::optional<std::string> NcclLink::wait_for_trouble() {
  const c10::DeviceGuard on_device(device_);  // See Note [The device of a thread].
  // Otherwise a question from this thread would spoil a graph that another one is capturing.
  int thread_local_capture = 1;
  offload::cuda_call("cudaThreadExchangeStreamCaptureMode", &thread_local_capture);
  while (true) {
    if (std::unique_lock lock(mutex_);
        wake_.wait_for(lock, kWatchInterval, [this] { return closing_; })) {
      return {};
    }
    const std::optional<Clock::duration> waited = delay();
    if (!waited) continue;
    if (const auto failure = communicator_->failure()) {
      return c10::str("rank ", mesh_.rank(), " lost a rank over NCCL; see the others' output (",
                      *failure, ")");
    }
    if (*waited > mesh_.timeout()) {
      return c10::str("rank ", mesh_.rank(), " waited ",
                      std::chrono::duration<double>(mesh_.timeout()).count(),
                      " s for an exchange over NCCL, so another rank has ended or stalled");
    }
  }
}

void NcclLink::watch() noexcept {
  try {
    const std::optional<std::string> trouble = wait_for_trouble();
    if (!trouble) return;
    // A program that makes no further collective call would not learn of it.
    TORCH_WARN("tessera: ", *trouble, ". The weights on its GPU are undefined.");
    mesh_.sever(*trouble);
  } catch (const c10::Error& error) {
    mesh_.sever(c10::str("rank ", mesh_.rank(), "'s GPU failed: ", error.what_without_backtrace()));
  } catch (const std::exception& error) {
    mesh_.sever(c10::str("rank ", mesh_.rank(), "'s GPU failed: ", error.what()));
  }
}

}  // namespace tessera::zero
