#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/prepared.h"

// How a table of jobs is laid over a grid. Each job gets a run of blocks, at least one. In each
// round, neighbouring threads of a block take neighbouring packs of elements.
namespace tessera::kernels::cuda {

inline constexpr int kPackNumel = 4;
inline constexpr int kBlockThreads = 256;
inline constexpr int kRounds = 4;

template <class Job>
struct Entry {
  Job job;
  int64_t first_block = 0;
  int64_t blocks = 0;
  /// The first pack is this much short, so that the others are aligned in the job's main array.
  int shift = 0;
};

/// A SumJob whose terms are in the table.
struct TabledSum {
  Output out;
  int64_t numel = 0;
  size_t terms_offset = 0;  ///< In bytes, from the start of the table.
  size_t term_count = 0;
};

/// The entries, then any terms. It has no pointer into itself, so it can be copied anywhere.
struct Table {
  std::vector<std::byte> bytes;
  int64_t jobs = 0;
  int64_t blocks = 0;
  bool is_compact = false;  ///< Whether any of its updates is.
};

Table tabulate(std::span<const UpdateJob> jobs);  ///< Of Entry<PreparedUpdate>.
Table tabulate(std::span<const NormJob> jobs);    ///< Of Entry<NormJob>.
Table tabulate(std::span<const SumJob> jobs);     ///< Of Entry<TabledSum>.

}  // namespace tessera::kernels::cuda
