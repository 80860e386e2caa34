#pragma once

#include <functional>
#include <span>

#include "tessera/language_model.h"

namespace tessera::data {

/// Fills a sequence's inputs, targets and positions.
using ReadSequence =
    std::function<void(size_t, std::span<int64_t>, std::span<int64_t>, std::span<int64_t>)>;

TokenBatch read_batch(c10::ArrayRef<size_t> sequences, int64_t length, const ReadSequence& read);

}  // namespace tessera::data
