// Saving and loading against plain writes and reads of as many bytes: bench_checkpoint [FOLDER]

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <fstream>

#include "engine/files/file.h"
#include "offload/host/limits.h"
#include "tests/benchmarks/job.h"

namespace tessera::bench {
namespace {

namespace fs = std::filesystem;

struct Cost {
  double seconds = 0;
  double added_bytes = 0;
};

/// Of the slowest and the greediest rank.
Cost cost_of(const World& world, const std::function<void()>& work) {
  std::ofstream("/proc/self/clear_refs") << "5";  // Starts the peak afresh.
  const int64_t before = offload::resident_bytes();
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  work();
  world.barrier();
  return {std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
          world.all_reduce(static_cast<double>(offload::peak_resident_bytes() - before),
                           ReduceOp::max)};
}

void transfer_plainly(const fs::path& path, int64_t bytes, bool writes) {
  static std::vector<char> block(4 << 20, 'x');
  const files::Descriptor file(open(path.c_str(), writes ? O_WRONLY | O_CREAT : O_RDONLY, 0600));
  for (int64_t done = 0; done < bytes;) {
    const size_t size = std::min<size_t>(block.size(), bytes - done);
    const ssize_t moved =
        writes ? write(file.get(), block.data(), size) : read(file.get(), block.data(), size);
    if (moved <= 0) throw FileError("cannot use " + path.string());
    done += moved;
  }
  if (writes && fsync(file.get()) != 0) throw FileError("cannot sync " + path.string());
}

void evict(const fs::path& folder) {
  for (const auto& entry : fs::directory_iterator(folder)) {
    posix_fadvise(files::Descriptor(open(entry.path().c_str(), O_RDONLY)).get(), 0, 0,
                  POSIX_FADV_DONTNEED);
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

bool measure(const fs::path& root) {
  const World world = World::from_environment();
  Job job("gpt:layers=23,width=1024,heads=16,vocab=12288", /*stage=*/2);
  job.train(1);
  const int64_t bytes = 12 * job.spec.parameter_count() / world.size();
  const fs::path plain = root / c10::str("plain", world.rank());
  std::vector<double> saves;
  std::vector<double> loads;
  double added = 0;
  for (int round = 0; round < 3; ++round) {
    const Cost written = cost_of(world, [&] { transfer_plainly(plain, bytes, true); });
    evict(root);
    const Cost read = cost_of(world, [&] { transfer_plainly(plain, bytes, false); });
    fs::remove(plain);
    sync();
    fs::path saved;
    const Cost save = cost_of(world, [&] { saved = job.engine.save_checkpoint(root); });
    evict(saved);
    const Cost load = cost_of(world, [&] { job.engine.load_checkpoint(root); });
    if (world.rank() == 0) {
      std::printf("%.0f MiB: plain write %.2f s, save %.2f s, plain read %.2f s, load %.2f s\n",
                  static_cast<double>(bytes * world.size()) / kMiB, written.seconds, save.seconds,
                  read.seconds, load.seconds);
      files::remove_tree(saved);
      sync();
    }
    saves.push_back(written.seconds / save.seconds);
    loads.push_back(read.seconds / load.seconds);
    added = std::max({added, save.added_bytes, load.added_bytes});
  }
  bool holds =
      report(world, "speed of a save / plain write and fsync, median", median(saves), ">=", 0.7);
  holds &= report(world, "speed of a verified cold load / plain cold read, median", median(loads),
                  ">=", 0.4);
  holds &= report(world, "MiB that either adds to a rank", added / kMiB, "<=", 256);
  return holds;
}

}  // namespace
}  // namespace tessera::bench

int main(int argc, char** argv) {
  using namespace tessera::bench;
  if (is_rank() && argc == 2) return measure(argv[1]) ? 0 : 1;
  const fs::path root =
      fs::path(argc > 1 ? argv[1] : ".") / c10::str("bench_checkpoint.", getpid());
  tessera::files::create_folder(root);
  const bool holds = run_ranks(2, {root});
  tessera::files::remove_tree(root);
  return holds ? 0 : 1;
}
