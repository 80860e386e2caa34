#include "zero/comm/ranks.h"

#include <c10/core/InferenceMode.h>

namespace tessera::zero {
namespace {

void as_contiguous(const at::Tensor& tensor, const std::function<void(const at::Tensor&)>& change) {
  const at::Tensor own = tensor.detach();
  const at::Tensor values = own.resolve_conj().resolve_neg().contiguous();
  change(values);
  if (!values.is_same(own)) own.copy_(values);
}

}  // namespace

Ranks::Ranks(const Rendezvous& rendezvous, std::optional<int> local_rank)
    : transport_(rendezvous),
      order_(
          transport_,
          [this] {
            for (const auto& stream : streams_) stream->finish();
          },
          [this] { hand_over(); }),
      local_rank_(local_rank.value_or(transport_.machines().place())) {}

std::optional<size_t> Ranks::stream_number(at::Device device) const {
  for (size_t number = 0; number < streams_.size(); ++number) {
    if (streams_[number]->device() == device) return number;
  }
  return {};
}

CommStream& Ranks::stream(at::Device device) {
  if (const std::optional<size_t> number = stream_number(device)) return *streams_[*number];
  const int tag = static_cast<int>(streams_.size()) + 1;
  CommStream& made = *streams_.emplace_back(std::make_unique<CommStream>(transport_, device, tag));
  if (made.has_library()) order_.confirm_in_background();
  if (device.is_cuda() || made.has_library()) exit_hook_.emplace([this] { leave_gpus(); });
  return made;
}

// Between calls, the others issue their side of every collective, and need this rank's: the
// GPUs finish them whatever those ranks do next. Inside a call that is not so.
void Ranks::leave_gpus() noexcept {
  if (order_.in_call()) transport_.abort(c10::str("rank ", rank(), " is exiting"));
  order_.drain();
  for (const auto& stream : streams_) {
    if (stream->device().is_cuda()) stream->close();
  }
}

void Ranks::hand_over() {
  for (const auto& stream : streams_) stream->hand_over();
}

void Ranks::run(at::Device device, const std::function<void(Group&)>& work) {
  if (size() == 1) return;
  hand_over();
  const std::optional<size_t> number = stream_number(device);
  if (!number || (device.is_cpu() && !streams_[*number]->has_library())) {
    return work(callers_group_);
  }
  const auto in_callers_mode = [&work, infers = c10::InferenceMode::is_enabled()](Group& group) {
    std::optional<c10::InferenceMode> mode;
    if (infers) mode.emplace();
    work(group);
  };
  streams_[*number]->run(in_callers_mode).join(device);
}

void Ranks::broadcast(const at::Tensor& tensor, int root) {
  const auto send = [&](const at::Tensor& values) {
    run(values.device(), [&](Group& group) { group.broadcast(values, root); });
  };
  // The root's tensor may be one that cannot be written.
  if (rank() == root) return send(tensor.detach().resolve_conj().resolve_neg().contiguous());
  as_contiguous(tensor, send);
}

void Ranks::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  as_contiguous(tensor, [&](const at::Tensor& values) {
    run(values.device(), [&](Group& group) { group.all_reduce(values, op); });
  });
}

void Ranks::send_receive(at::Device device, PerRank sends, PerRank receives) {
  run(device, [&](Group& group) { group.send_receive(sends, receives); });
}

}  // namespace tessera::zero
