#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/checksum.h"
#include "kernels/cuda/packs.h"
#include "kernels/cuda/table.h"
#include "kernels/cuda/update.h"

// What one block of a grid does in each pass. A Block, real or simulated, has
//   index()              its place in the grid;
//   each(work)           calls work(thread) on each of its threads;
//   sum(work)            the same, and gives all threads the sum of the results, in a fixed order;
//   by_quads(begin, end) calls end(thread, begin(thread)) on each thread. In between, the
//                        `largest` of four neighbours' HeldMoments become the largest of them all;
//   write(to, value)     one store for the whole block;
//   add(to, value)       one atomic addition for the whole block;
//   arrive(counter)      adds 1 and returns the new count. What blocks wrote before they arrived
//                        can be read after, through a volatile pointer.
namespace tessera::kernels::cuda {

/// A Table, wherever its bytes are now.
struct TableView {
  const std::byte* bytes;
  int64_t jobs;
};

/// A block's part of its job.
template <class Job>
class Share {
 public:
  TESSERA_DEVICE Share(TableView table, int64_t block) {
    const auto* entries = reinterpret_cast<const Entry<Job>*>(table.bytes);
    for (int64_t end = table.jobs; end - index_ > 1;) {
      const int64_t middle = (index_ + end) / 2;
      if (entries[middle].first_block <= block) {
        index_ = middle;
      } else {
        end = middle;
      }
    }
    entry_ = entries + index_;
    const int64_t first_pack = (block - entry_->first_block) * kRounds * kBlockThreads;
    begin_ = first_pack * kPackNumel - entry_->shift;
    numel_ = entry_->job.numel;
  }

  TESSERA_DEVICE int64_t job_index() const { return index_; }
  TESSERA_DEVICE const Entry<Job>& entry() const { return *entry_; }

  /// Past the end of the job, it is empty.
  TESSERA_DEVICE Pack pack(int round, int thread) const {
    const int64_t start = begin_ + (round * kBlockThreads + thread) * kPackNumel;
    const int64_t at = start > 0 ? start : 0;
    const int64_t end = start + kPackNumel < numel_ ? start + kPackNumel : numel_;
    return {at, at < end ? static_cast<int>(end - at) : 0};
  }

  /// Calls work(pack) for each pack of one thread.
  template <class Work>
  TESSERA_DEVICE void for_packs(int thread, const Work& work) const {
    for (int round = 0; round < kRounds; ++round) {
      const Pack own = pack(round, thread);
      if (own.count == 0) return;
      work(own);
    }
  }

 private:
  int64_t index_ = 0;
  const Entry<Job>* entry_;
  int64_t begin_;
  int64_t numel_;
};

struct UpdatePass {
  template <class Block>
  TESSERA_DEVICE void operator()(TableView table, const Block& block) const {
    const Share<PreparedUpdate> share(table, block.index());
    block.each([&](int thread) {
      share.for_packs(thread, [&](Pack pack) { update_pack(share.entry().job, pack); });
    });
  }
};

/// It takes any job, but spends instructions on formats and blocks.
struct CompactUpdatePass {
  static_assert(4 * kPackNumel == kBlockNumel);

  template <class Block>
  TESSERA_DEVICE void operator()(TableView table, const Block& block) const {
    const Share<PreparedUpdate> share(table, block.index());
    const PreparedUpdate& job = share.entry().job;
    for (int round = 0; round < kRounds; ++round) {
      block.by_quads(
          [&](int thread) { return update_compact_pack(job, share.pack(round, thread)); },
          [&](int thread, const HeldMoments& held) {
            if (job.moment_bits == 8) store_held(held, job, share.pack(round, thread));
          });
    }
  }
};

struct WeightedSumPass {
  template <class Block>
  TESSERA_DEVICE void operator()(TableView table, const Block& block) const {
    const Share<TabledSum> share(table, block.index());
    const TabledSum job = share.entry().job;
    const auto* terms = reinterpret_cast<const Term*>(table.bytes + job.terms_offset);
    const float zero = job.term_count == 0 ? 0.0F : -0.0F;  // Only -0 adds nothing to both zeros.
    block.each([&](int thread) {
      share.for_packs(thread, [&](Pack pack) {
        Floats sum{{zero, zero, zero, zero}};
        for (size_t t = 0; t < job.term_count; ++t) {
          const Floats values = load(terms[t].values, pack);
          TESSERA_UNROLL
          for (int i = 0; i < kPackNumel; ++i) sum.lane[i] += terms[t].factor * values.lane[i];
        }
        store(sum, job.out, pack);
      });
    });
  }
};

/// Each block leaves its own sum, and the last of a job to arrive adds them up in their order.
struct SumSquaresPass {
  double* sums;        ///< One per job.
  double* block_sums;  ///< One per block.
  unsigned* arrivals;  ///< One per job, zero at the start.

  template <class Block>
  TESSERA_DEVICE void operator()(TableView table, const Block& block) const {
    const Share<NormJob> share(table, block.index());
    const Entry<NormJob> entry = share.entry();
    const double own = block.sum([&](int thread) {
      double sum = 0;
      share.for_packs(thread, [&](Pack pack) {
        for (const double value : load(entry.job.values, pack).lane) sum += value * value;
      });
      return sum;
    });
    block.write(block_sums + block.index(), own);
    if (block.arrive(arrivals + share.job_index()) != entry.blocks) return;

    const volatile double* parts = block_sums + entry.first_block;
    const double total = block.sum([&](int thread) {
      double sum = 0;
      for (int64_t i = thread; i < entry.blocks; i += kBlockThreads) sum += parts[i];
      return sum;
    });
    block.write(sums + share.job_index(), total);
  }
};

template <class Bits>
TESSERA_DEVICE uint32_t checksum_of_pack(const void* values, Pack pack) {
  const Lanes<Bits> bits = load_lanes(static_cast<const Bits*>(values), pack);
  uint32_t sum = 0;
  TESSERA_UNROLL
  for (int i = 0; i < kPackNumel; ++i) {
    if (i < pack.count) sum += checksum_term(bits.lane[i], static_cast<uint32_t>(pack.at + i));
  }
  return sum;
}

struct ChecksumPass {
  uint32_t* sums;  ///< One per job, zero at the start.

  template <class Block>
  TESSERA_DEVICE void operator()(TableView table, const Block& block) const {
    const Share<NormJob> share(table, block.index());
    const Input values = share.entry().job.values;
    // A double holds the sum of a block's 32-bit numbers exactly.
    const double own = block.sum([&](int thread) {
      uint32_t sum = 0;
      share.for_packs(thread, [&](Pack pack) {
        sum += values.dtype == Dtype::fp32 ? checksum_of_pack<uint32_t>(values.data, pack)
                                           : checksum_of_pack<uint16_t>(values.data, pack);
      });
      return static_cast<double>(sum);
    });
    block.add(sums + share.job_index(), static_cast<uint32_t>(static_cast<uint64_t>(own)));
  }
};

}  // namespace tessera::kernels::cuda
