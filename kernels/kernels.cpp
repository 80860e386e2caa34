#include "kernels/kernels.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/prepared.h"
#include "kernels/simd.h"

namespace tessera::kernels {
namespace {

/// A table cut into pieces for threads to take. The cuts do not depend on the number of threads.
class Pieces {
 public:
  struct Piece {
    size_t job;
    int64_t begin;
    int64_t end;
  };

  template <class Job>
  explicit Pieces(std::span<const Job> jobs) {
    pieces_.reserve(jobs.size());
    for (size_t job = 0; job < jobs.size(); ++job) {
      const int64_t numel = jobs[job].numel;
      for (int64_t begin = 0; begin < numel; begin += kPieceNumel) {
        pieces_.push_back({job, begin, std::min(begin + kPieceNumel, numel)});
      }
      numel_ += numel;
    }
  }

  size_t size() const { return pieces_.size(); }
  const Piece& operator[](size_t index) const { return pieces_[index]; }

  /// Calls work(piece, its index) for each piece.
  template <class Work>
  void run(int threads, const Work& work) const {
    // All threads or one: libgomp ends and restarts workers whenever a team changes size.
    if (threads <= 1 || numel_ < 2 * kPieceNumel) {
      for (size_t i = 0; i < size(); ++i) work(pieces_[i], i);
      return;
    }
    // Tiny pieces are taken many at a time, or the threads would queue for the counter.
    const size_t batch = std::clamp<size_t>(size() * kPieceNumel / numel_, 1, 16);
#pragma omp parallel for num_threads(threads) schedule(dynamic, batch)
    for (size_t i = 0; i < size(); ++i) work(pieces_[i], i);
  }

 private:
  static constexpr int64_t kPieceNumel = 1 << 15;

  std::vector<Piece> pieces_;
  int64_t numel_ = 0;
};

template <class Sum>
void sum_pieces(std::span<const NormJob> jobs, std::span<Sum> sums, int threads,
                Sum (*sum_of)(const NormJob&, int64_t, int64_t)) {
  const Pieces pieces(jobs);
  std::vector<Sum> partial(pieces.size());
  pieces.run(threads, [&](const Pieces::Piece& piece, size_t index) {
    partial[index] = sum_of(jobs[piece.job], piece.begin, piece.end);
  });
  std::fill_n(sums.begin(), jobs.size(), Sum{});
  for (size_t i = 0; i < pieces.size(); ++i) sums[pieces[i].job] += partial[i];
}

/// Makes every bit of the result depend on every bit of `state` and `value`, as SplitMix64 does.
uint64_t absorb(uint64_t state, uint64_t value) {
  state = (state ^ value) + 0x9e3779b97f4a7c15;
  state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
  state = (state ^ (state >> 27)) * 0x94d049bb133111eb;
  return state ^ (state >> 31);
}

}  // namespace

RandomBits RandomBits::of(uint64_t seed, std::string_view parameter, int64_t update) {
  uint64_t state = absorb(0, seed);
  for (const char letter : parameter) state = absorb(state, static_cast<uint8_t>(letter));
  state = absorb(state, update);
  return {static_cast<uint32_t>(state), static_cast<uint32_t>(state >> 32) | 1};
}

void update(std::span<const UpdateJob> jobs, int threads) {
  std::vector<PreparedUpdate> prepared;
  prepared.reserve(jobs.size());
  for (const UpdateJob& job : jobs) prepared.push_back(prepare(job));
  Pieces(jobs).run(threads, [&](const Pieces::Piece& piece, size_t /*index*/) {
    simd::update(prepared[piece.job], piece.begin, piece.end);
  });
}

void sum_squares(std::span<const NormJob> jobs, std::span<double> sums, int threads) {
  sum_pieces(jobs, sums, threads, &simd::sum_squares);
}

void checksum(std::span<const NormJob> jobs, std::span<uint32_t> sums, int threads) {
  sum_pieces(jobs, sums, threads, &simd::checksum);
}

void weighted_sum(std::span<const SumJob> jobs, int threads) {
  Pieces(jobs).run(threads, [&](const Pieces::Piece& piece, size_t /*index*/) {
    simd::weighted_sum(jobs[piece.job], piece.begin, piece.end);
  });
}

}  // namespace tessera::kernels
