#include "offload/compact.h"

#include "offload/aten_kernels.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/plain_formats.h"

namespace tessera::kernels {
namespace {

using offload::CompactMasters;
using offload::CompactMoments;

const std::array<Rule, 4> kRules{Adam{.lr = 1e-4, .weight_decay = 0.1},
                                 Adam{.weight_decay = 0.1, .decoupled_decay = false},
                                 Sgd{.momentum = 0.9, .nesterov = true}, Lion{.lr = 1e-4}};
constexpr std::array<StateFormat, 8> kFormats{
    {{24, 8}, {16, 16}, {24, 16}, {16, 8}, {24, 32}, {16, 32}, {32, 16}, {32, 8}}};

/// Over six powers of ten, so that blocks cannot hold all their elements.
at::Tensor spread(int64_t numel) {
  return at::randn({numel}) * at::pow(10, -6 * at::rand({numel}));
}

Dtype dtype_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return Dtype::fp32;
  return tensor.scalar_type() == at::kHalf ? Dtype::fp16 : Dtype::bf16;
}

/// The tensors of one update, in a backend's memory and at any alignment.
class Compact {
 public:
  Compact(const Backend& backend, const Rule& rule, StateFormat format, at::ScalarType dtype,
          const at::Tensor& start)
      : backend_(backend) {
    const at::Tensor zeros = at::zeros_like(start);
    job = {.rule = rule,
           .gradient = own(zeros),
           .weights = own(start.to(dtype)),
           .moment_bits = format.moment_bits};
    if (format.master_bits == 32) job.master = own(start);
    if (format.master_bits == 24)
      job.corrections = own(CompactMasters::of(start, dtype, 24).corrections);
    for (const int slot : {0, 1}) {
      job.state.at(slot) = own(zeros.to(offload::state_dtype(dtype, format.moment_bits)));
      if (format.moment_bits == 8)
        job.exponents.at(slot) = own(at::zeros({blocks_of(start.numel())}, at::kByte));
    }
  }

  /// Takes the step that `job` is at, in pieces of `piece` elements.
  void update(const at::Tensor& gradient, int64_t piece = INT32_MAX) {
    job.gradient.copy_(gradient);
    job.random = RandomBits::of(7, "weight", job.step);
    std::vector<UpdateJob> pieces;
    for (int64_t at = 0; at < gradient.numel(); at += piece) {
      const auto from = [](const at::Tensor& each, int64_t first) -> void* {
        return each.defined() ? static_cast<char*>(each.data_ptr()) + first * each.element_size()
                              : nullptr;
      };
      const auto exponents = [&](int slot) {
        return static_cast<uint8_t*>(from(job.exponents.at(slot), at / kBlockNumel));
      };
      pieces.push_back({.rule = job.rule,
                        .step = job.step,
                        .numel = std::min(piece, gradient.numel() - at),
                        .gradient = {from(job.gradient, at), dtype_of(job.gradient)},
                        .gradient_scale = static_cast<float>(job.gradient_scale),
                        .master = static_cast<float*>(from(job.master, at)),
                        .state = {from(job.state[0], at), from(job.state[1], at)},
                        .weights = {from(job.weights, at), dtype_of(job.weights)},
                        .adopt_edits = job.adopt_edits,
                        .corrections = static_cast<int8_t*>(from(job.corrections, at)),
                        .moment_bits = job.moment_bits,
                        .exponents = {exponents(0), exponents(1)},
                        .random = job.random.from(at)});
    }
    backend_.update(pieces, 2);
    ++job.step;
  }

  at::Tensor master() const {
    return job.master.defined() ? job.master.clone()
                                : CompactMasters{job.weights, job.corrections}.floats();
  }
  at::Tensor moment(int slot) const {
    return CompactMoments{job.state.at(slot), job.exponents.at(slot)}.floats(slot).clone();
  }
  bool has_the_bits_of(const Compact& other) const {
    return std::ranges::equal(arrays_, other.arrays_, {}, &Array::bytes, &Array::bytes);
  }

  offload::TensorUpdate job;

 private:
  at::Tensor own(const at::Tensor& values) {
    // An odd byte beyond the tensor stays 0, since the bits are compared.
    const auto shift = static_cast<int64_t>(shifts_() % 2 * (shifts_() % 8));
    const bool wide = values.element_size() == 4;
    const auto numel = static_cast<int64_t>(wide ? values.numel() : (values.nbytes() + 1) / 2);
    const Array& array =
        arrays_.emplace_back(backend_, wide ? Dtype::fp32 : Dtype::bf16, numel, shift);
    return at::from_blob(array.output().data, values.sizes(), values.options()).copy_(values);
  }

  static inline std::mt19937 shifts_{3};
  const Backend& backend_;
  std::vector<Array> arrays_;
};

void for_each_setting(const std::function<void(const Rule&, StateFormat, at::ScalarType)>& body) {
  torch::manual_seed(1);
  for (const Rule& rule : kRules) {
    for (const StateFormat format : kFormats) {
      for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
        SCOPED_TRACE(c10::str("rule ", rule.index(), ", ", format.master_bits, "/",
                              format.moment_bits, ", ", dtype));
        body(rule, format, dtype);
      }
    }
  }
}

/// `exact` has made the same update in fp32.
void expect_plain_rounding(const Compact& compact, const Compact& exact, StateFormat format) {
  const offload::TensorUpdate& job = compact.job;
  const at::Tensor random =
      (at::arange(job.weights.numel()) * int64_t{job.random.stride} + int64_t{job.random.first})
          .remainder(int64_t{1} << 32);
  if (format.master_bits == 32) {
    EXPECT_TRUE(job.master.equal(exact.job.master) && job.weights.equal(exact.job.weights));
  } else {
    const plain::Master expected = plain::master(
        exact.master().to(at::kDouble), job.weights.scalar_type(), format.master_bits, random);
    EXPECT_TRUE(job.weights.to(at::kDouble).equal(expected.weight));
    EXPECT_TRUE(!job.corrections.defined() ||
                job.corrections.to(at::kDouble).equal(expected.correction));
    EXPECT_TRUE(compact.master().to(at::kDouble).allclose(expected.value(), 0x1p-23, 1e-40));
    EXPECT_TRUE(compact.master().to(job.weights.dtype()).equal(job.weights));
  }
  for (int slot = 0; slot < state_spec(job.rule).buffers(); ++slot) {
    at::Tensor expected = exact.moment(slot).to(at::kDouble);
    if (format.moment_bits != 32)
      expected = plain::moment(expected, slot, format.moment_bits, random);
    EXPECT_TRUE(compact.moment(slot).to(at::kDouble).equal(expected)) << "moment " << slot;
    if (format.moment_bits != 8) continue;
    EXPECT_TRUE(plain::moment_of(job.state.at(slot), job.exponents.at(slot), slot).equal(expected));
  }
}

/// The second step has 16-bit gradients, and an edit for fp32 masters to adopt.
void expect_two_plain_steps(const Backend& backend, const Rule& rule, StateFormat format,
                            at::ScalarType dtype, int64_t numel) {
  Compact compact(backend, rule, format, dtype, spread(numel));
  for (int step = 1; step <= 2; ++step) {
    Compact exact(backend, rule, {}, dtype, compact.master());
    for (const int slot : {0, 1}) exact.job.state.at(slot).copy_(compact.moment(slot));
    exact.job.step = step;
    const at::Tensor gradient = spread(numel) * (at::rand({numel}) > 0.1);
    for (Compact* each : {&exact, &compact}) {
      offload::TensorUpdate& job = each->job;
      job.gradient_scale = 0.3F;
      if (step == 2) job.gradient = job.gradient.view(dtype).narrow(0, 0, numel);
      job.adopt_edits = step == 2 && format.master_bits == 32;
      if (job.adopt_edits) job.weights[numel / 2] = 3;
      each->update(gradient);
    }
    expect_plain_rounding(compact, exact, format);
  }
}

TEST_P(Kernels, RoundCompactStateAsThePlainFormatsSay) {
  size_t turn = 0;
  for_each_setting([&](const Rule& rule, StateFormat format, at::ScalarType dtype) {
    const int64_t numel = std::array{1, 15, 16, 17, 67, 1029, 4099}.at(turn++ % 7);
    expect_two_plain_steps(backend(), rule, format, dtype, numel);
  });
}

// These two have loops of their own. The length takes several pieces, and a second thread.
TEST_P(Kernels, RoundCompactAdamWSoAtAnyLength) {
  torch::manual_seed(1);
  for (const StateFormat format : {StateFormat{24, 8}, StateFormat{16, 16}}) {
    for (const int64_t numel : {1, 17, 256, 65'536 + 300}) {
      SCOPED_TRACE(c10::str(format.master_bits, " bits, ", numel, " elements"));
      expect_two_plain_steps(backend(), kRules[0], format, at::kBFloat16, numel);
    }
  }
}

TEST_P(Kernels, GiveCompactStateTheBitsOfAtenWhereverAJobIsCut) {
  for_each_setting([&](const Rule& rule, StateFormat format, at::ScalarType dtype) {
    // LibTorch's square root may be off in its last bit, which longer masters may keep.
    if (std::holds_alternative<Adam>(rule) && format.master_bits != 16) return;
    const at::Tensor start = spread(203);
    Compact cut(backend(), rule, format, dtype, start);
    Compact aten(backend(), rule, format, dtype, start);
    for (; aten.job.step <= 3; ++aten.job.step) {
      cut.update(aten.job.gradient.copy_(spread(203)), 3 * kBlockNumel);
      aten.job.random = cut.job.random;
      offload::aten::update({&aten.job, 1});
    }
    EXPECT_TRUE(cut.has_the_bits_of(aten));
  });
}

TEST_P(Kernels, KeepCompactChangesThatAreFarBelowTheLastPlace) {
  constexpr int64_t kNumel = 8192;
  constexpr int kSteps = 100;
  for (const StateFormat format : {StateFormat{16, 16}, StateFormat{24, 8}}) {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      // A 256th of bf16's last place, or a 32nd of a correction's step.
      const double rate = format.master_bits == 16 ? 0x1p-15 : 0x1p-20;
      Compact descent(backend(), Sgd{.lr = rate}, format, dtype, at::full({kNumel}, 1.5));
      Compact from_zero(backend(), Sgd{.lr = 0x1p-28}, format, dtype, at::zeros({kNumel}));
      Compact decay(backend(), Adam{}, format, dtype, at::ones({kNumel}));
      decay.update(at::ones({kNumel}));
      for (int step = 0; step < kSteps; ++step) {
        descent.update(at::ones({kNumel}));
        from_zero.update(at::ones({kNumel}));
        decay.update(at::zeros({kNumel}));
      }
      const auto mean = [](const at::Tensor& each) {
        return each.to(at::kDouble).mean().item<double>();
      };
      EXPECT_NEAR((1.5 - mean(descent.master())) / (kSteps * rate), 1, 0.05)
          << format.master_bits << dtype;
      EXPECT_NEAR(mean(from_zero.master()) / (kSteps * 0x1p-28), -1, 0.05);
      EXPECT_NEAR(mean(decay.moment(1)) / 1e-3, std::pow(0.999, kSteps), 0.005);
    }
  }
}

TEST_P(Kernels, LeaveCompactZerosInfinitiesAndNanAsTheyAre) {
  const float nan = std::bit_cast<float>(0x7fffffff);
  const at::Tensor start = at::tensor({0.0F, -0.0F, INFINITY, -INFINITY, nan, -nan}).repeat(7);
  for (const int bits : {16, 24}) {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      Compact compact(backend(), Sgd{}, {bits, 32}, dtype, start);
      if (bits == 24) compact.job.corrections.random_(-127, 128);  // As an edit leaves them.
      for (int step = 0; step < 20; ++step) compact.update(at::zeros_like(start));
      EXPECT_TRUE(compact.master().allclose(start, 0, 0, /*equal_nan=*/true)) << compact.master();
      compact.update(at::full_like(start, nan));
      EXPECT_TRUE(compact.job.weights.isnan().all().item<bool>());
    }
  }
}

TEST(CompactFormats, HoldEveryValueOfTheirOwnExactly) {
  torch::manual_seed(2);
  const auto any_random = [](const at::Tensor& like) {
    return at::randint(INT32_MIN, INT32_MAX, like.sizes(), at::kInt);
  };
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor grid = plain::grid_of(dtype).slice(0, 1, -1).repeat(16);
    const at::Tensor corrections = at::randint(-127, 128, grid.sizes(), at::kChar);
    const CompactMasters masters{(grid * at::randn_like(grid).sign()).to(dtype), corrections};
    const CompactMasters again = CompactMasters::of(masters.floats(), dtype, 24);
    EXPECT_TRUE(again.weights.equal(masters.weights) && again.corrections.equal(corrections));
  }
  for (const int slot : {0, 1}) {
    const at::Tensor values = slot == 0 ? spread(9999) : spread(9999).square();
    const CompactMoments moments = CompactMoments::of(values, slot, 8, any_random(values));
    for (const at::Tensor& random : {at::Tensor(), any_random(values)}) {
      const CompactMoments again = CompactMoments::of(moments.floats(slot), slot, 8, random);
      EXPECT_TRUE(again.values.equal(moments.values) && again.exponents.equal(moments.exponents));
    }
  }
}

TEST(CompactFormats, RoundToTheNearestWithoutRandomBits) {
  torch::manual_seed(2);
  // With ties between two weights.
  const at::Tensor values =
      at::cat({at::rand({9999}) + 1, at::arange(1, 2, 0x1p-11).to(at::kFloat)});
  for (const auto& [dtype, last_place] :
       {std::pair(at::kBFloat16, 0x1p-7), std::pair(at::kHalf, 0x1p-10)}) {
    const CompactMasters masters = CompactMasters::of(values, dtype, 24);
    EXPECT_TRUE(masters.weights.equal(values.to(dtype)));
    EXPECT_TRUE(masters.floats().allclose(values, 0, last_place / 255 / 2 + 0x1p-23));
  }
  EXPECT_TRUE(CompactMoments::of(-values, 0, 8).floats(0).allclose(-values, 0, 0x1p-4));
}

TEST(RandomBits, DependOnTheSeedTheParameterAndTheUpdate) {
  std::set<uint32_t> seen;
  for (const uint64_t seed : {0, 1}) {
    for (const char* name : {"a.weight", "b.weight"}) {
      for (const int64_t update : {0, 1}) seen.insert(RandomBits::of(seed, name, update).at(5));
    }
  }
  EXPECT_EQ(seen.size(), 8);
}

}  // namespace
}  // namespace tessera::kernels
