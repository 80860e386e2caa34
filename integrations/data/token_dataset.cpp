#include "tessera/token_dataset.h"

#include <ATen/ops/empty.h>

#include <span>

#include "integrations/data/token_file.h"
#include "tessera/language_model.h"

namespace tessera {

static_assert(data::TokenFile::kIgnored == kIgnoredTarget);

TokenDataset::TokenDataset(const std::filesystem::path& path, int64_t length)
    : file_(std::make_shared<const data::TokenFile>(path)),
      length_(length),
      size_(file_->sequences(length)) {}

torch::data::Example<> TokenDataset::get(size_t index) {
  torch::data::Example<> example(at::empty({length_}, at::kLong), at::empty({length_}, at::kLong));
  const auto span_of = [](const at::Tensor& tensor) {
    return std::span(tensor.data_ptr<int64_t>(), tensor.numel());
  };
  file_->read(index, span_of(example.data), span_of(example.target));
  return example;
}

int64_t TokenDataset::vocab() const { return file_->vocab(); }

void TokenDataset::require_vocab(int64_t model_vocab) const { file_->require_vocab(model_vocab); }

}  // namespace tessera
