#include "zero/comm/backends/nccl_backend.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <exception>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "tessera/error.h"
#include "zero/comm/backends/c10d_group.h"
#include "zero/comm/backends/nccl_communicator.h"
#include "zero/comm/backends/nccl_watchdog.h"
#include "zero/comm/launch_order.h"

namespace tessera::zero {
namespace {

/// Work on the current stream, which whatever comes next follows anyway.
struct InStreamOrder final : c10d::Work {
  InStreamOrder() { finish(); }
};

NcclCommunicator::Op nccl_op(const c10d::ReduceOp& op) {
  if (op == c10d::ReduceOp::MIN) return NcclCommunicator::Op::min;
  return op == c10d::ReduceOp::MAX ? NcclCommunicator::Op::max : NcclCommunicator::Op::sum;
}

/// What `C10dGroup` uses of a back end. LibTorch's ProcessGroupNCCL would take a CUDA toolkit to
/// build against, a second stream for each collective, and its peers' help to shut down.
class NcclBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  NcclBackend(HostTransport& transport, const Partition& ranks, at::Device device,
              const std::string& id)
      : Backend(ranks.place(), ranks.size()),
        nccl_(std::make_shared<NcclCommunicator>(id, ranks.place(), ranks.size(), device)),
        watchdog_(nccl_, transport, device) {}

  const std::string getBackendName() const override {  // NOLINT(*-const-return-type): c10d's.
    return "NCCL";
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& /*options*/) override {
    nccl_->all_gather(input, output);
    return launched();
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    nccl_->reduce_scatter(input, output, nccl_op(options.reduceOp));
    return launched();
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    nccl_->all_reduce(tensors.at(0), nccl_op(options.reduceOp));
    return launched();
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    nccl_->broadcast(tensors.at(0), static_cast<int>(options.rootRank));
    return launched();
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& /*even*/,
                        std::vector<int64_t>& /*even*/,
                        const c10d::AllToAllOptions& /*options*/) override {
    nccl_->all_to_all(input, output);
    return launched();
  }

  // Sends and receives are launched together, by `endCoalescing`.
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override {}

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    sends_.push_back({peer, tensors.at(0)});
    return nullptr;
  }

  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    receives_.push_back({peer, tensors.at(0)});
    return nullptr;
  }

  WorkPtr endCoalescing() override {
    if (sends_.empty() && receives_.empty()) return done_;
    nccl_->send_receive(std::exchange(sends_, {}), std::exchange(receives_, {}));
    return launched();
  }

  void shutdown() override { watchdog_.close(); }

 private:
  WorkPtr launched() {
    watchdog_.note_launch();
    return done_;
  }

  std::shared_ptr<NcclCommunicator> nccl_;
  NcclWatchdog watchdog_;
  std::vector<NcclCommunicator::Message> sends_;
  std::vector<NcclCommunicator::Message> receives_;
  WorkPtr done_ = c10::make_intrusive<InStreamOrder>();
};

/// Null on every rank if one of them has no NCCL.
c10::intrusive_ptr<c10d::Backend> start_nccl(HostTransport& transport, const Partition& ranks,
                                             at::Device device, int tag) {
  const at::Tensor scratch = at::zeros({2, ranks.size()}, at::dtype(at::kFloat).device(device));
  // NCCL connects without a time-out, so first see that every rank has come and can use its GPU.
  std::string offer;
  if (!NcclCommunicator::obstacle())
    offer = ranks.place() == 0 ? NcclCommunicator::new_id() : "yes";
  const std::vector<std::string> offers = transport.share(offer, tag);
  if (std::ranges::count(offers, "") > 0) return nullptr;
  const auto backend =
      c10::make_intrusive<NcclBackend>(transport, ranks, device, offers[ranks.members()[0]]);
  // NCCL links ranks, and takes the memory for that, when a collective first needs them. That
  // should not be at the peak of a backward.
  C10dGroup group(backend, transport, tag);
  group.all_gather(scratch);
  group.all_reduce(scratch, ReduceOp::sum);
  if (transport.machines().within(ranks).part_count() == 1)
    group.all_to_all(scratch[0], scratch[1]);
  offload::Event::now(device).wait();
  transport.require_connection();
  return backend;
}

}  // namespace

std::unique_ptr<Group> connect_nccl(HostTransport& transport, at::Device device, int tag) {
  const auto connect = [&transport, device, tag](const Partition& ranks) {
    const auto give_up = [&](const char* cause) {
      const std::string reason = c10::str("rank ", transport.rank(), " could not start NCCL on ",
                                          device, "; NCCL_DEBUG=INFO shows more (", cause, ")");
      transport.abort(reason);
      return PeerError(reason);
    };
    try {
      BackgroundLaunch::await_others(nullptr);
      return start_nccl(transport, ranks, device, tag);
    } catch (const PeerError&) {
      throw;
    } catch (const c10::Error& error) {
      throw give_up(error.what_without_backtrace());
    } catch (const std::exception& error) {
      throw give_up(error.what());
    }
  };
  const c10::intrusive_ptr<c10d::Backend> backend = connect(transport.everyone());
  return backend ? std::make_unique<C10dGroup>(backend, transport, tag, connect) : nullptr;
}

}  // namespace tessera::zero
