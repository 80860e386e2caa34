#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace tessera::kernels {

/// One implementation of kernels.h, with calls that block.
struct Backend {
  std::string name;
  /// Makes it the one in use. Returns why it cannot run here, or nothing.
  std::function<std::string()> select = [] { return ""; };
  /// Memory that both it and the test can use, aligned for any vector of CUDA's.
  std::function<std::shared_ptr<std::byte[]>(size_t)> allocate = [](size_t bytes) {
    return std::shared_ptr<std::byte[]>(new std::byte[bytes]);
  };
  std::function<void(std::span<const UpdateJob>, int)> update = kernels::update;
  std::function<void(std::span<const NormJob>, std::span<double>, int)> sum_squares =
      kernels::sum_squares;
  std::function<void(std::span<const NormJob>, std::span<uint32_t>, int)> checksum =
      kernels::checksum;
  std::function<void(std::span<const SumJob>, int)> weighted_sum = kernels::weighted_sum;
};

inline std::ostream& operator<<(std::ostream& out, const Backend& backend) {
  return out << backend.name;
}

/// The CUDA kernels on a grid that the host simulates, and on a GPU. Only in a CUDA build.
std::vector<Backend> cuda_backends();

}  // namespace tessera::kernels
