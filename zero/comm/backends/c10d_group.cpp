#include "zero/comm/backends/c10d_group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "tessera/error.h"
#include "zero/comm/sockets.h"

namespace tessera::zero {
namespace {

at::Tensor flat_view(const at::Tensor& tensor) { return tensor.as_strided({tensor.numel()}, {1}); }

/// What is only moved travels so, since the libraries lack some dtypes.
at::Tensor byte_view(const at::Tensor& tensor) { return flat_view(tensor).view(at::kByte); }

at::Tensor own_shard(const at::Tensor& flat, const Group& group) {
  const int64_t numel = flat.numel() / group.size();
  return flat.narrow(0, group.rank() * numel, numel);
}

at::ScalarType reduction_dtype(at::ScalarType dtype) {
  if (!at::isFloatingType(dtype)) return at::kLong;
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace

C10dGroup::C10dGroup(c10::intrusive_ptr<c10d::Backend> backend, HostTransport& transport, int tag,
                     Connect connect)
    : Group(backend->getRank(), backend->getSize()),
      backend_(std::move(backend)),
      transport_(transport),
      tag_(tag),
      connect_(std::move(connect)) {}

C10dGroup::~C10dGroup() = default;

Group& C10dGroup::part(const Partition& partition) {
  if (partition.part_count() == 1) return *this;
  if (partition.size() == 1) return group_of_one_;
  std::unique_lock lock(mutex_);
  if (const auto found = parts_.find(partition.parts()); found != parts_.end())
    return *found->second;
  lock.unlock();  // Connecting waits for work in the background, which may need another part.
  auto part = std::make_unique<C10dGroup>(connect_(partition), transport_, tag_);
  lock.lock();
  return *(parts_[partition.parts()] = std::move(part));
}

template <class Options>
Options C10dGroup::with_timeout() const {
  Options options;
  options.timeout = transport_.timeout();
  return options;
}

void C10dGroup::guarded(const char* collective, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    transport_.abort(c10::str("rank ", transport_.rank(), " failed in ", collective, " over ",
                              backend_->getBackendName(), "; see the others' output (",
                              cause.substr(0, cause.find('\n')), ")"));
    // If an earlier failure has ended the library, that is the better reason.
    transport_.require_connection();
    throw;
  }
}

void C10dGroup::all_gather(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  at::Tensor all = byte_view(tensor);
  at::Tensor own = own_shard(all, *this);
  guarded("an all-gather", [&] {
    backend_->_allgather_base(all, own, with_timeout<c10d::AllgatherOptions>())->wait();
  });
}

void C10dGroup::reduce_scatter(const at::Tensor& tensor) {
  at::Tensor all = flat_view(tensor);
  at::Tensor own = own_shard(all, *this);
  guarded("a reduce-scatter", [&] {
    backend_->_reduce_scatter_base(own, all, with_timeout<c10d::ReduceScatterOptions>())->wait();
  });
}

void C10dGroup::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  if (tensor.numel() == 0) return;
  const bool sums = op == ReduceOp::sum || op == ReduceOp::mean;
  const at::Tensor values =
      flat_view(sums && tensor.is_complex() ? at::view_as_real(tensor) : tensor);
  if (!sums && !at::isIntegralType(values.scalar_type(), /*includeBool=*/true)) {
    // The libraries' own minimum and maximum may drop a NaN.
    const at::Tensor rows = at::empty({size(), values.numel()}, values.options());
    rows[rank()].copy_(values);
    all_gather(rows);
    values.copy_(op == ReduceOp::min ? rows.amin(0) : rows.amax(0));
    return;
  }
  std::vector<at::Tensor> wide{values.to(reduction_dtype(values.scalar_type()))};
  auto options = with_timeout<c10d::AllreduceOptions>();
  if (!sums) options.reduceOp = op == ReduceOp::min ? c10d::ReduceOp::MIN : c10d::ReduceOp::MAX;
  guarded("an all-reduce", [&] { backend_->allreduce(wide, options)->wait(); });
  if (op == ReduceOp::mean) wide[0].div_(size());
  if (!wide[0].is_same(values)) values.copy_(wide[0]);
}

void C10dGroup::broadcast(const at::Tensor& tensor, int root) {
  if (tensor.numel() == 0) return;
  std::vector<at::Tensor> bytes{byte_view(tensor)};
  auto options = with_timeout<c10d::BroadcastOptions>();
  options.rootRank = root;
  guarded("a broadcast", [&] { backend_->broadcast(bytes, options)->wait(); });
}

void C10dGroup::all_to_all(const at::Tensor& input, const at::Tensor& output) {
  at::Tensor from = byte_view(input);
  at::Tensor to = byte_view(output);
  std::vector<int64_t> even;
  guarded("an all-to-all", [&] {
    backend_->alltoall_base(to, from, even, even, with_timeout<c10d::AllToAllOptions>())->wait();
  });
}

void C10dGroup::send_receive(PerRank sends, PerRank receives) {
  const BlockSigpipe quiet;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  guarded("an exchange", [&] {
    // On a stream, each would wait for the one before it unless they are one batch.
    const bool batches = backend_->supportsCoalescing();
    if (batches) backend_->startCoalescing();
    for (const bool receiving : {true, false}) {
      for (int peer = 0; peer < size(); ++peer) {
        const at::Tensor& tensor = (receiving ? receives : sends)[peer];
        if (peer == rank() || !tensor.defined() || tensor.numel() == 0) continue;
        std::vector<at::Tensor> bytes{byte_view(tensor)};
        works.push_back(receiving ? backend_->recv(bytes, peer, tag_)
                                  : backend_->send(bytes, peer, tag_));
      }
    }
    if (batches) works = {backend_->endCoalescing()};
    for (const auto& work : works) work->wait(transport_.timeout());
  });
}

void C10dGroup::close() noexcept {
  for (const auto& [partition, part] : parts_) part->close();
  backend_->shutdown();
}

}  // namespace tessera::zero
