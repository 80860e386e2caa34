#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "kernels/kernels.h"
#include "tests/kernels/backends.h"
#include "tests/kernels/reference.h"

namespace tessera::kernels {

inline constexpr std::array kDtypes{Dtype::fp32, Dtype::bf16, Dtype::fp16};

/// Around the sizes of a vector, an unrolled loop and a CUDA block.
inline constexpr std::array<int64_t, 12> kLengths{0, 1, 3, 4, 7, 15, 16, 17, 33, 67, 131, 1029};

/// Zeros between guards, `shift` elements off alignment. Fails the test if a guard gets changed.
class Array {
 public:
  Array(const Backend& backend, Dtype dtype, int64_t numel, int64_t shift)
      : dtype_(dtype),
        width_(dtype == Dtype::fp32 ? 4 : 2),
        numel_(numel),
        memory_(backend.allocate(2 * kGuardBytes + (shift + numel) * width_)),
        data_(memory_.get() + kGuardBytes + shift * width_) {
    std::fill(memory_.get(), address(numel) + kGuardBytes, kGuard);
    std::fill(data_, address(numel), std::byte{0});
  }
  Array(Array&&) = default;
  ~Array() {
    if (!memory_) return;
    const auto is_guard = [](std::byte byte) { return byte == kGuard; };
    EXPECT_TRUE(std::all_of(memory_.get(), data_, is_guard)) << "written before an array";
    EXPECT_TRUE(std::all_of(address(numel_), address(numel_) + kGuardBytes, is_guard))
        << "written past an array of " << numel_;
  }

  int64_t numel() const { return numel_; }
  Dtype dtype() const { return dtype_; }
  Input input(int64_t from = 0) const { return {address(from), dtype_}; }
  Output output(int64_t from = 0) const { return {address(from), dtype_}; }
  float* floats(int64_t from = 0) const { return static_cast<float*>(output(from).data); }
  std::vector<std::byte> bytes() const { return {data_, address(numel_)}; }

  double operator[](int64_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, address(i), width_);
    return reference::decode(bits, dtype_);
  }
  void set_bits(int64_t i, uint32_t bits) { std::memcpy(address(i), &bits, width_); }
  void set(int64_t i, double value) { set_bits(i, reference::encode(value, dtype_)); }

  void randomize(std::mt19937& random) {
    std::uniform_real_distribution<double> values(-2, 2);
    for (int64_t i = 0; i < numel_; ++i) set(i, values(random));
  }

 private:
  static constexpr int64_t kGuardBytes = 64;
  static constexpr std::byte kGuard{0x5a};

  std::byte* address(int64_t i) const { return data_ + i * width_; }

  Dtype dtype_;
  int64_t width_;
  int64_t numel_;
  std::shared_ptr<std::byte[]> memory_;
  std::byte* data_;
};

/// Its tests run on every SIMD target of this machine, and on the CUDA backends.
class Kernels : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    const std::string obstacle = backend().select();
    if (!obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  static const Backend& backend() { return GetParam(); }

  /// Half of the arrays are aligned, the rest shifted at random.
  Array zeros(Dtype dtype, int64_t numel) {
    const auto shift = static_cast<int64_t>(random_() % 2 * (random_() % 16));
    return {backend(), dtype, numel, shift};
  }

  Array noise(Dtype dtype, int64_t numel) {
    Array array = zeros(dtype, numel);
    array.randomize(random_);
    return array;
  }

  std::mt19937& random() { return random_; }

 private:
  std::mt19937 random_{20};
};

}  // namespace tessera::kernels
