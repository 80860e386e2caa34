#include "tessera/token_dataset.h"

#include <ATen/ops/empty.h>

#include <functional>

#include "engine/world/default_log.h"
#include "engine/world/environment.h"
#include "integrations/data/packing.h"
#include "integrations/data/token_batch.h"

namespace tessera {
namespace {

using data::Packing;

static_assert(data::TokenFile::kIgnored == kIgnoredTarget);

std::shared_ptr<const Packing> open_packing(const std::filesystem::path& path, int64_t length,
                                            Packing::Rows rows) {
  auto packing = std::make_shared<const Packing>(data::TokenFile(path), length, rows);
  if (const std::string notice = packing->long_records(); !notice.empty()) {
    standard_error_of(launched_rank())(LogLevel::notice, notice);
  }
  return packing;
}

}  // namespace

TokenBatch data::read_batch(c10::ArrayRef<size_t> sequences, int64_t length,
                            const ReadSequence& read) {
  const auto empty = [&] { return at::empty({std::ssize(sequences), length}, at::kLong); };
  TokenBatch batch{empty(), empty(), empty()};
  for (size_t i = 0; i < sequences.size(); ++i) {
    const auto row = [&](const at::Tensor& all) {
      return std::span(all.data_ptr<int64_t>() + (i * length), length);
    };
    read(sequences[i], row(batch.tokens), row(batch.targets), row(batch.positions));
  }
  return batch;
}

TokenDataset::TokenDataset(const std::filesystem::path& path, int64_t length)
    : packing_(open_packing(path, length, Packing::Rows::one_record)), length_(length) {}

torch::data::Example<> TokenDataset::get(size_t index) {
  const TokenBatch one =
      data::read_batch(index, length_, std::bind_front(&Packing::read, packing_));
  return {one.tokens[0], one.targets[0]};
}

std::optional<size_t> TokenDataset::size() const { return packing_->sequences(); }
int64_t TokenDataset::vocab() const { return packing_->file().vocab(); }

void TokenDataset::require_vocab(int64_t model_vocab) const {
  packing_->file().require_vocab(model_vocab);
}

PackedDataset::PackedDataset(const std::filesystem::path& path, int64_t length)
    : packing_(open_packing(path, length, Packing::Rows::packed)), length_(length) {}

TokenBatch PackedDataset::get_batch(c10::ArrayRef<size_t> indices) {
  return data::read_batch(indices, length_, std::bind_front(&Packing::read, packing_));
}

std::optional<size_t> PackedDataset::size() const { return packing_->sequences(); }

void PackedDataset::require_vocab(int64_t model_vocab) const {
  packing_->file().require_vocab(model_vocab);
}

}  // namespace tessera
