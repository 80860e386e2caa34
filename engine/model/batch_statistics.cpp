#include "engine/model/batch_statistics.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "tessera/sync_batch_norm.h"
#include "zero/intercept/intercept.h"

namespace tessera {
namespace {

std::vector<at::Tensor> views_like(const at::Tensor& flat, const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> views;
  views.reserve(tensors.size());
  int64_t offset = 0;
  for (const at::Tensor& each : tensors) {
    views.push_back(flat.narrow(0, offset, each.numel()).view(each.sizes()));
    offset += each.numel();
  }
  return views;
}

}  // namespace

bool BatchStatistics::Group::fits() const {
  return std::ranges::equal(tensors, kept_views, [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes();
  });
}

void BatchStatistics::Group::allocate() {
  const c10::InferenceMode for_training(false);
  int64_t numel = 0;
  for (const at::Tensor& each : tensors) numel += each.numel();
  at::ScalarType dtype = tensors.front().scalar_type();
  for (const at::Tensor& each : tensors) dtype = at::promoteTypes(dtype, each.scalar_type());
  kept = at::empty({numel}, tensors.front().options().dtype(dtype));
  present = at::empty_like(kept);
  kept_views = views_like(kept, tensors);
  present_views = views_like(present, tensors);
}

// With versions of their own, so that a graph which has saved the tensors does not mind.
std::vector<at::Tensor> BatchStatistics::Group::aliases() const {
  std::vector<at::Tensor> all;
  all.reserve(tensors.size());
  for (const at::Tensor& each : tensors) all.push_back(each.variable_data());
  return all;
}

void BatchStatistics::follow(const ModuleTree& modules) {
  std::vector<Group> found{{}, {.counters = true}, {.synchronised = true}, {true, true}};
  std::unordered_set<const c10::TensorImpl*> seen;
  modules.for_each([&](const torch::nn::Module& module, const std::string& /*prefix*/) {
    const bool synchronised = module.as<SyncBatchNormImpl>() != nullptr;
    const auto buffers = module.named_buffers(/*recurse=*/false);
    for (const auto& item : buffers) {
      const bool counter = item.key() == "num_batches_tracked" && buffers.contains("running_mean");
      const bool moment = item.key() == "running_mean" || item.key() == "running_var";
      if ((!counter && !moment) || !seen.insert(item->unsafeGetTensorImpl()).second) continue;
      found[(synchronised ? 2 : 0) + (counter ? 1 : 0)].tensors.push_back(item.value());
    }
  });
  std::erase_if(found, [](const Group& group) { return group.tensors.empty(); });
  const auto same = [](const Group& a, const Group& b) {
    return std::ranges::equal(a.tensors, b.tensors, &at::Tensor::is_same);
  };
  if (std::ranges::equal(found, groups_, same)) return;
  groups_ = std::move(found);
  accept();
}

void BatchStatistics::begin_batch() {
  unchecked_ ? settle(/*undo=*/false) : accept();
  unchecked_ = undoable_ = true;
}

void BatchStatistics::end_batch(bool dropped) {
  unchecked_ = true;  // Below stage 3, the model may have run without Engine::forward.
  if (dropped) settle(/*undo=*/undoable_);
  undoable_ = false;
}

void BatchStatistics::restore_if_not_finite() {
  if (unchecked_) settle(/*undo=*/false);
}

void BatchStatistics::accept() {
  const zero::PauseInterception pause;
  for (Group& group : groups_) {
    if (!group.fits()) group.allocate();
    at::_foreach_copy_(group.kept_views, group.aliases());
  }
  unchecked_ = false;
}

void BatchStatistics::settle(bool undo) {
  if (groups_.empty() || !std::ranges::all_of(groups_, &Group::fits)) return accept();
  const zero::PauseInterception pause;
  std::vector<std::vector<at::Tensor>> aliases;
  at::Tensor overflowed = at::zeros({}, groups_.front().kept.options().dtype(at::kBool));
  for (const Group& group : groups_) {
    at::_foreach_copy_(group.present_views, aliases.emplace_back(group.aliases()));
    if (group.counters) continue;
    overflowed.logical_or_(group.kept.isfinite().gt(group.present.isfinite()).any());
  }
  for (size_t i = 0; i < groups_.size(); ++i) {
    Group& group = groups_[i];
    if (!undo || group.synchronised)
      group.kept.copy_(at::where(overflowed, group.kept, group.present));
    at::_foreach_copy_(aliases[i], group.kept_views);
  }
  unchecked_ = false;
}

std::vector<int64_t> BatchStatistics::sizes() const {
  std::vector<int64_t> all;
  for (const Group& group : groups_) {
    int64_t& numel = all.emplace_back();
    for (const at::Tensor& each : group.tensors) numel += each.numel();
  }
  return all;
}

void BatchStatistics::average(zero::Ranks& ranks, bool count) {
  settle(/*undo=*/false);
  if (ranks.size() == 1) return;
  for (Group& group : groups_) {
    if (group.counters) continue;
    const at::Tensor own = group.kept.to(at::kDouble);
    // The last element counts the ranks.
    const at::Tensor sums = at::cat({own, own.new_ones({1})});
    count ? sums.masked_fill_(own.isfinite().all().logical_not(), 0) : sums.zero_();
    ranks.all_reduce(sums, ReduceOp::sum);
    const at::Tensor counted = sums[-1];
    group.kept.copy_(at::where(counted.gt(0), sums.slice(0, 0, -1) / counted, own));
    at::_foreach_copy_(group.aliases(), group.kept_views);
  }
}

}  // namespace tessera
