#include "zero/gradient_shard.h"

#include <utility>

#include "offload/compute.h"

namespace tessera::zero {

using offload::Access;

PartialSquares PartialSquares::of(std::span<const Parameter* const> parameters, Range part,
                                  const at::Tensor& values, double weight, int threads) {
  PartialSquares squares{.factor = weight * weight};
  std::vector<at::Tensor> segments;
  for (const Parameter* parameter : parameters) {
    const Range segment = parameter->range & part;
    if (segment.empty()) continue;
    squares.parameters.push_back(parameter->index);
    segments.push_back(values.narrow(0, segment.begin - part.begin, segment.size()));
  }
  squares.sums = offload::sum_squares(segments, threads);
  return squares;
}

GradientShard::GradientShard(offload::OffloadContext& context, offload::Placement placement,
                             at::ScalarType dtype, Range range)
    : context_(context), placement_(std::move(placement)), dtype_(dtype), range_(range) {}

offload::Array& GradientShard::sums() {
  if (squares_) squares_.reset();  // The caller may write.
  if (!sums_) sums_ = offload::Array(context_, MemoryKind::gradients, placement_, dtype_, range_);
  if (landed_) add_landed_to_sums();
  return sums_;
}

void GradientShard::add_landed_to_sums() {
  offload::Lease landed = landed_.lease(range_, Access::read, at::kCPU);
  const offload::TensorSum sum{sums_[range_], {{landed[range_], landed_weight_}}};
  offload::weighted_sum({&sum, 1}, context_.options().threads);
  landed_ = {};
}

GradientShard::Source GradientShard::source() {
  if (landed_) return {landed_, landed_weight_};
  return {sums_ ? sums_ : sums(), 1};
}

offload::Event GradientShard::receive(Range part, const at::Tensor& mean, double weight,
                                      Contribution contribution,
                                      std::span<const Parameter* const> parameters) {
  // 16-bit sums would round the product.
  const bool as_it_is =
      contribution.last && !contribution.keep && dtype_ == offload::full_precision(dtype_);
  if (part.begin == range_.begin) {
    if (!as_it_is || sums_ || placement_.file) {
      sums();
    } else if (!landed_) {
      landed_ = offload::Array(context_, MemoryKind::gradients, placement_, mean.scalar_type(),
                               range_, offload::Pinning::for_transfers);
    }
    landed_weight_ = weight;
    squares_ = contribution.last ? std::make_shared<std::vector<PartialSquares>>() : nullptr;
  }
  const int threads = context_.options().threads;
  offload::Array::OnSum take_squares;
  if (as_it_is) {
    squares_->push_back(PartialSquares::of(parameters, part, mean, weight, threads));
  } else if (contribution.last) {
    take_squares = [squares = squares_, parameters, threads](Range chunk, const at::Tensor& sum) {
      squares->push_back(PartialSquares::of(parameters, chunk, sum, 1, threads));
    };
  }
  return landed_ ? landed_.download(part, mean)
                 : sums_.accumulate(part, mean, weight, contribution.keep, take_squares);
}

const std::vector<PartialSquares>* GradientShard::squares() const {
  if (!squares_) return nullptr;
  for (const offload::Event& sum : sums_.pending(range_, Access::read)) sum.wait();
  return squares_.get();
}

void GradientShard::move_to(const offload::Placement& placement) {
  if (placement == placement_) return;
  if (sums_ || landed_) sums().move_to(placement);
  placement_ = placement;
}

void GradientShard::drop() {
  sums_ = landed_ = {};
  squares_.reset();
}

}  // namespace tessera::zero
