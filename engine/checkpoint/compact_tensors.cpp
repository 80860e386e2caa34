#include "engine/checkpoint/compact_tensors.h"

#include "offload/compact.h"
#include "zero/state_array.h"

namespace tessera::checkpoints {
namespace {

Stored as_masters(const Stored& weights, const Stored& corrections) {
  Stored masters = weights;
  masters.dtype = at::kFloat;
  masters.verify = [=](Range range) {
    weights.verify(range);
    corrections.verify(range);
  };
  masters.read = [=](Range range) {
    return offload::CompactMasters{weights.read(range), corrections.read(range)}.floats();
  };
  return masters;
}

Stored as_moments(const Stored& codes, const Stored& exponents, int slot) {
  Stored moments = codes;
  moments.dtype = at::kFloat;
  moments.verify = [=](Range range) {
    codes.verify(range);
    exponents.verify(zero::StateArray::blocks_of(range));
  };
  moments.read = [=](Range range) {
    const Range blocks = zero::StateArray::blocks_of(range);
    const int64_t first = blocks.begin * kernels::kBlockNumel;
    return offload::CompactMoments{codes.read({first, range.end}), exponents.read(blocks)}
        .floats(slot)
        .slice(0, range.begin - first);
  };
  return moments;
}

}  // namespace

void decode_compact_tensors(Catalogue& tensors, const Manifest& manifest) {
  for (auto& [name, tensor] : tensors) {
    const auto require = [&, &own = name](bool holds) {
      if (!holds) manifest.refuse("has parts of " + files::excerpt(own) + " that do not fit");
    };
    if (const auto found = tensors.find(kCorrections + name); found != tensors.end()) {
      const Stored& corrections = found->second;
      require((tensor.dtype == at::kBFloat16 || tensor.dtype == at::kHalf) &&
              corrections.dtype == at::kChar && corrections.shape.numel() == tensor.shape.numel());
      tensor = as_masters(tensor, corrections);
    }
    for (const int slot : {0, 1}) {
      if (!name.starts_with(slot_prefix(slot)) || tensor.dtype != at::kByte) continue;
      const auto found = tensors.find(kExponents + name);
      require(found != tensors.end() && found->second.dtype == at::kByte &&
              found->second.shape.numel() == kernels::blocks_of(tensor.shape.numel()));
      tensor = as_moments(tensor, found->second, slot);
    }
  }
}

}  // namespace tessera::checkpoints
