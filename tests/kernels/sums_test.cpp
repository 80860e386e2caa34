#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "tests/kernels/fixture.h"

namespace tessera::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

/// Tells the zeros apart, but not the NaNs.
bool same_value(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

void check_cast(const Backend& backend, const Array& from, const Array& to) {
  const Term term{from.input()};
  const SumJob job{to.output(), {&term, 1}, from.numel()};
  backend.weighted_sum({&job, 1}, 2);
  for (int64_t i = 0; i < from.numel(); ++i) {
    ASSERT_PRED2(same_value, to[i], reference::nearest(from[i], to.dtype())) << "from " << from[i];
  }
}

double sum_of_squares(const Backend& backend, const Array& values, int threads = 1) {
  const NormJob job{values.input(), values.numel()};
  double sum = -1;
  backend.sum_squares({&job, 1}, {&sum, 1}, threads);
  return sum;
}

TEST(CopyPastCache, CopiesExactlyItsBytesAtAnyAlignment) {
  std::vector<std::byte> from(70'000);
  for (size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(1 + i % 251);
  for (const size_t bytes : {0, 63, 32'767, 32'768, 69'001}) {
    for (size_t offset = 0; offset < 67; offset += 11) {
      std::vector<std::byte> to(from.size());
      std::vector<std::byte> expected(from.size());
      copy_past_cache(to.data() + offset, from.data() + 3, bytes);
      std::copy_n(from.data() + 3, bytes, expected.data() + offset);
      ASSERT_TRUE(to == expected) << bytes << " bytes at " << offset;
    }
  }
}

TEST(LargeSums, OfFloatsAreTheSameAtAnyAlignment) {
  constexpr int64_t kNumel = 41'003;
  std::vector<float> values(kNumel + 2);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  const std::vector<Term> terms{{{values.data()}, 0.5F}, {{&values[1]}, 4}, {{&values[2]}, -1}};
  for (int64_t offset = 0; offset < 17; offset += 3) {
    std::vector<float> out(kNumel + 17);
    std::vector<float> expected(out.size());
    const SumJob job{{out.data() + offset}, terms, kNumel};
    weighted_sum({&job, 1}, 2);
    for (int64_t i = 0; i < kNumel; ++i) {
      expected[offset + i] = 0.5F * values[i] + 4 * values[i + 1] - values[i + 2];
    }
    ASSERT_TRUE(out == expected) << "at " << offset;
  }
}

TEST_P(Kernels, ChecksumsAreTheSumOfTheTermsAtAnyLengthAndAlignment) {
  std::vector<Array> arrays;
  std::vector<NormJob> jobs;
  std::vector<uint32_t> expected;
  std::vector<int64_t> lengths(kLengths.begin(), kLengths.end());
  lengths.push_back(70'001);
  for (const Dtype dtype : kDtypes) {
    for (const int64_t numel : lengths) {
      const Array& values = arrays.emplace_back(noise(dtype, numel));
      jobs.push_back({values.input(), numel});
      uint32_t& sum = expected.emplace_back();
      for (int64_t i = 0; i < numel; ++i) {
        uint32_t bits = 0;
        std::memcpy(&bits, values.input(i).data, dtype == Dtype::fp32 ? 4 : 2);
        sum += checksum_term(bits, i);
      }
    }
  }
  std::vector<uint32_t> sums(jobs.size(), 1);
  backend().checksum(jobs, sums, 2);
  EXPECT_EQ(sums, expected);
}

TEST(Checksums, TellSignsAndOrdersApart) {
  const auto sum_of = [](const std::vector<float>& values) {
    const NormJob job{{values.data()}, std::ssize(values)};
    uint32_t sum = 0;
    checksum({&job, 1}, {&sum, 1}, 1);
    return sum;
  };
  for (int numel = 2; numel < 300; ++numel) {
    std::vector<float> values(numel);
    for (int i = 0; i < numel; ++i) values[i] = static_cast<float>(i + 1);
    std::vector<float> negated(numel);
    std::ranges::transform(values, negated.begin(), std::negate());
    EXPECT_NE(sum_of(negated), sum_of(values)) << numel;
    EXPECT_NE(sum_of({values.rbegin(), values.rend()}), sum_of(values)) << numel;
  }
}

TEST(Reference, KnowsTheFormats) {
  EXPECT_EQ(reference::decode(0x3c00, Dtype::fp16), 1);
  EXPECT_EQ(reference::decode(0xfbff, Dtype::fp16), -65504);
  EXPECT_EQ(reference::decode(0x0001, Dtype::fp16), 0x1p-24);
  EXPECT_EQ(reference::decode(0x4049, Dtype::bf16), 3.140625);
  EXPECT_EQ(reference::encode(0.1, Dtype::fp32), 0x3dcccccd);
  EXPECT_EQ(reference::nearest(65519, Dtype::fp16), 65504);
  EXPECT_EQ(reference::nearest(65520, Dtype::fp16), kInfinity);
  EXPECT_EQ(reference::nearest(257, Dtype::bf16), 256);
  EXPECT_EQ(reference::nearest(259, Dtype::bf16), 260);
}

TEST_P(Kernels, CastsEvery16BitPatternToEveryDtype) {
  for (const Dtype dtype : {Dtype::bf16, Dtype::fp16}) {
    Array patterns = zeros(dtype, 1 << 16);
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) patterns.set_bits(bits, bits);
    for (const Dtype to : kDtypes) check_cast(backend(), patterns, zeros(to, 1 << 16));
  }
}

TEST_P(Kernels, CastRoundsEveryTieToEvenAndItsNeighboursToNearest) {
  for (const Dtype dtype : {Dtype::bf16, Dtype::fp16}) {
    Array values = zeros(Dtype::fp32, 3 << 16);
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
      const double low = reference::decode(bits, dtype);
      double high = reference::decode((bits + 1) & 0xffff, dtype);
      if (std::isinf(high)) high = 2 * low - reference::decode(bits - 1, dtype);
      const uint32_t tie = reference::encode((low + high) / 2, Dtype::fp32);
      for (uint32_t i = 0; i < 3; ++i) values.set_bits(3 * bits + i, tie + i - 1);
    }
    check_cast(backend(), values, zeros(dtype, values.numel()));
  }
}

TEST_P(Kernels, CastKeepsExtremesInBodiesAndTails) {
  // NaNs that truncation or a carry would turn into numbers, then the ends of fp32's range.
  for (const uint32_t bits : {0x7f800001U, 0xff800001U, 0x7fffffffU, 0xffffffffU, 0x7f800000U,
                              0xff800000U, 0x7f7fffffU, 0x00000001U, 0x807fffffU, 0x80000000U}) {
    Array values = zeros(Dtype::fp32, 35);
    for (int64_t i = 0; i < 35; ++i) values.set_bits(i, bits);
    for (const Dtype to : kDtypes) check_cast(backend(), values, zeros(to, 35));
  }
}

TEST_P(Kernels, WeightedSumAddsInFp32InOrderAndRoundsOnce) {
  constexpr size_t kJobs = 200;
  std::vector<Array> arrays;
  std::vector<std::vector<Term>> terms(kJobs);
  std::vector<SumJob> jobs;
  std::vector<std::vector<double>> expected;
  std::vector<Array> outs;
  for (size_t j = 0; j < kJobs; ++j) {
    const int64_t numel = j == 8 ? 70'001 : kLengths[random()() % kLengths.size()];
    outs.push_back(noise(kDtypes[j % 3], numel));
    expected.emplace_back(numel, 0.0);
    for (size_t t = 0; t < (j < kJobs / 2 ? j % 5 : j % 13); ++t) {
      const Array& values =
          t == 2 ? outs.back() : arrays.emplace_back(noise(kDtypes[random()() % 3], numel));
      terms[j].push_back({values.input(), 0.7F - 0.3F * static_cast<float>(t)});
      for (int64_t i = 0; i < numel; ++i) {
        const double product = reference::nearest(terms[j][t].factor * values[i], Dtype::fp32);
        expected[j][i] = reference::nearest(expected[j][i] + product, Dtype::fp32);
      }
    }
    jobs.push_back({outs.back().output(), terms[j], numel});
  }
  backend().weighted_sum(jobs, 3);
  for (size_t j = 0; j < kJobs; ++j) {
    for (int64_t i = 0; i < jobs[j].numel; ++i) {
      ASSERT_EQ(outs[j][i], reference::nearest(expected[j][i], outs[j].dtype())) << j << " " << i;
    }
  }
}

TEST_P(Kernels, SumSquaresMatchesTheReferenceWithTheSameBitsOnAnyThreads) {
  std::vector<Array> arrays;
  std::vector<NormJob> jobs;
  for (size_t j = 0; j < 200; ++j) {
    const int64_t numel = j % 70 == 9 ? 100'003 : kLengths[j / 3 % kLengths.size()];
    jobs.push_back({arrays.emplace_back(noise(kDtypes[j % 3], numel)).input(), numel});
  }
  std::vector<double> sums(jobs.size(), -1);
  backend().sum_squares(jobs, sums, 1);
  for (size_t j = 0; j < jobs.size(); ++j) {
    long double expected = 0;
    for (int64_t i = 0; i < jobs[j].numel; ++i) expected += arrays[j][i] * arrays[j][i];
    EXPECT_NEAR(sums[j], expected, 1e-13 * sums[j]) << j;
  }
  for (const int threads : {2, 5}) {
    std::vector<double> threaded(jobs.size(), -1);
    backend().sum_squares(jobs, threaded, threads);
    EXPECT_EQ(threaded, sums);
  }
}

TEST_P(Kernels, SumSquaresNeitherOverflowsNorUnderflows) {
  for (const double value : {1e30F, -kLargest, 1e-44F}) {
    Array values = zeros(Dtype::fp32, 67);
    for (int64_t i = 0; i < 67; ++i) values.set(i, value);
    EXPECT_NEAR(sum_of_squares(backend(), values) / (value * value), 67, 1e-12);
  }
}

TEST_P(Kernels, SumSquaresShowsANonFiniteValueAnywhere) {
  for (const Dtype dtype : kDtypes) {
    Array values = noise(dtype, 67);
    for (int64_t i = 0; i < 67; ++i) {
      for (const float bad : {kInfinity, -kInfinity, std::nanf("")}) {
        values.set(i, bad);
        ASSERT_FALSE(std::isfinite(sum_of_squares(backend(), values))) << bad << " at " << i;
      }
      values.set(i, 1);
    }
    EXPECT_EQ(sum_of_squares(backend(), values), 67);
  }
}

TEST_P(Kernels, SumSquaresStaysAccurateOverAHundredMillionElements) {
  constexpr int64_t kNumel = 100'000'000;
  const Array values = zeros(Dtype::fp32, kNumel);
  std::fill_n(values.floats(), kNumel, 0.1F);
  EXPECT_NEAR(sum_of_squares(backend(), values, 2) / (values[0] * values[0] * kNumel), 1, 1e-12);
}

TEST_P(Kernels, EmptyTablesAndJobsTouchNoMemory) {
  backend().update({}, 2);
  backend().weighted_sum({}, 2);
  backend().sum_squares({}, {}, 2);
  backend().update(std::vector<UpdateJob>(2), 2);
  backend().weighted_sum(std::vector<SumJob>(2), 2);
  std::vector<double> sums(2, -1);
  backend().sum_squares(std::vector<NormJob>(2), sums, 2);
  EXPECT_EQ(sums, std::vector<double>(2, 0));
}

}  // namespace
}  // namespace tessera::kernels
