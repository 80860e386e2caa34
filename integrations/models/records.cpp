#include "integrations/models/records.h"

#include <c10/util/ScopeExit.h>
#include <torch/torch.h>

#include <algorithm>

#include "integrations/data/token_file.h"
#include "offload/host_copy.h"
#include "tessera/error.h"

namespace tessera::models {
namespace {

/// From the longest down.
std::vector<data::Piece> records_in(const at::Tensor& positions) {
  std::vector<data::Piece> records;
  const int64_t* all = positions.const_data_ptr<int64_t>();
  for (int64_t i = 0; i < positions.numel(); ++i) {
    if (all[i] == 0) {
      records.push_back({i, 0});
    } else if (i % positions.size(1) == 0 || all[i] != records.back().count) {
      throw UsageError(c10::str("TokenBatch::positions has ", all[i], " at index ", i,
                                "; start each sequence and each record at 0, and count up"));
    }
    ++records.back().count;
  }
  std::ranges::stable_sort(records, std::greater(), &data::Piece::count);
  return records;
}

}  // namespace

Records::Records(const at::Tensor& tokens, const at::Tensor& positions) : longest_(tokens.size(1)) {
  const at::Tensor on_host =
      positions.defined() ? positions.to(at::kCPU, at::kLong).contiguous() : positions;
  const auto records = on_host.defined() ? records_in(on_host) : std::vector<data::Piece>();
  if (std::ssize(records) <= tokens.size(0)) {
    positions_ = torch::arange(longest_, tokens.options()).unsqueeze(0);
    return;
  }
  longest_ = records.front().count;
  const int64_t count = tokens.numel();
  // One upload has the positions, each token's place, and each place's token.
  std::vector<int64_t> table(on_host.const_data_ptr<int64_t>(),
                             on_host.const_data_ptr<int64_t>() + count);
  table.resize(2 * count);
  for (const auto& [first, length] : records) {
    if (lengths_.empty() || 2 * length <= lengths_.back()) {
      lengths_.push_back(length);
      sizes_.push_back(0);
    }
    for (int64_t i = 0; i < lengths_.back(); ++i) {
      if (i < length) table[count + first + i] = std::ssize(table) - (2 * count);
      table.push_back(first + std::min(i, length - 1));
    }
    sizes_.back() += lengths_.back();
  }
  const at::Tensor uploaded = offload::upload(torch::tensor(table), tokens.device(), at::kLong);
  positions_ = uploaded.slice(0, 0, count).view(tokens.sizes());
  place_of_token_ = uploaded.slice(0, count, 2 * count);
  token_of_place_ = uploaded.slice(0, 2 * count);
}

at::Tensor Records::attend(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, const Attention& attention) const {
  const auto on_rows = [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2);
  };
  if (lengths_.empty()) return on_rows(queries, keys, values);
  // Recent GPUs prefer cuDNN's attention, which builds a plan for each new shape.
  at::Context& context = at::globalContext();
  const auto restore = c10::make_scope_exit(
      [&, was = context.userEnabledCuDNNSDP()] { context.setSDPUseCuDNN(was); });
  context.setSDPUseCuDNN(false);
  const auto groups_of = [&](const at::Tensor& x) {
    std::vector<at::Tensor> groups =
        x.flatten(0, 1).index_select(0, token_of_place_).split_with_sizes(sizes_);
    for (size_t i = 0; i < groups.size(); ++i)
      groups[i] = groups[i].unflatten(0, {-1, lengths_[i]});
    return groups;
  };
  std::vector<at::Tensor> mixed = groups_of(queries);
  const std::vector<at::Tensor> k = groups_of(keys);
  const std::vector<at::Tensor> v = groups_of(values);
  for (size_t i = 0; i < mixed.size(); ++i) mixed[i] = on_rows(mixed[i], k[i], v[i]).flatten(0, 1);
  return torch::cat(mixed).index_select(0, place_of_token_).view(queries.sizes());
}

}  // namespace tessera::models
