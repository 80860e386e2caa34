#include "kernels/cuda/table.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace tessera::kernels::cuda {
namespace {

template <class Item>
void append(Table& table, const Item& item) {
  static_assert(std::is_trivially_copyable_v<Item> && alignof(Item) == alignof(double));
  table.bytes.resize(table.bytes.size() + sizeof(item));
  std::memcpy(&table.bytes[table.bytes.size() - sizeof(item)], &item, sizeof(item));
}

template <class Job>
void append_job(Table& table, const Job& job, Input main_array) {
  constexpr int64_t kShareNumel = kRounds * kBlockThreads * kPackNumel;
  const size_t width = main_array.dtype == Dtype::fp32 ? 4 : 2;
  const auto address = reinterpret_cast<uintptr_t>(main_array.data);
  const auto shift = static_cast<int>(address / width % kPackNumel);
  const int64_t blocks = std::max<int64_t>(1, (shift + job.numel + kShareNumel - 1) / kShareNumel);
  append(table, Entry<Job>{job, table.blocks, blocks, shift});
  table.blocks += blocks;
  ++table.jobs;
}

}  // namespace

Table tabulate(std::span<const UpdateJob> jobs) {
  Table table;
  for (const UpdateJob& job : jobs) {
    const PreparedUpdate prepared = prepare(job);
    table.is_compact |= prepared.is_compact();
    Input main_array =
        job.master != nullptr ? Input{job.master} : Input{job.weights.data, job.weights.dtype};
    if (prepared.moment_bits == 8) main_array = {};  // No pack may span two exponents.
    append_job(table, prepared, main_array);
  }
  return table;
}

Table tabulate(std::span<const NormJob> jobs) {
  Table table;
  for (const NormJob& job : jobs) append_job(table, job, job.values);
  return table;
}

Table tabulate(std::span<const SumJob> jobs) {
  Table table;
  size_t terms_offset = jobs.size() * sizeof(Entry<TabledSum>);
  for (const SumJob& job : jobs) {
    append_job(table, TabledSum{job.out, job.numel, terms_offset, job.terms.size()},
               {job.out.data, job.out.dtype});
    terms_offset += job.terms.size_bytes();
  }
  for (const SumJob& job : jobs) {
    for (const Term& term : job.terms) append(table, term);
  }
  return table;
}

}  // namespace tessera::kernels::cuda
