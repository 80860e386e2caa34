// bench_nvme [FOLDER]: trains a 400M-parameter GPT on one CPU rank with everything in swap files in
// FOLDER, by default the current one. Exits with 1 if it misses the memory or the time target.

#include <fcntl.h>
#include <sys/mman.h>
#include <torch/torch.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <system_error>

#include "integrations/models/gpt.h"
#include "offload/host/limits.h"
#include "offload/host/pages.h"
#include "tessera/tessera.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr models::GptSpec kModel{.layers = 28, .width = 1024, .heads = 16, .vocab = 50257};
constexpr double kMostBytes = 1.5e9;
constexpr double kMostTimeRatio = 1.3;
constexpr int kRounds = 5;

// Of each fp32 parameter an update reads the gradient, the weight and two moments. It writes the
// last three.
constexpr int64_t kBytesRead = 16;
constexpr int64_t kBytesWritten = 12;
constexpr int64_t kBytesKept = 16;

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The baseline: a file of the state's size, and blocking O_DIRECT calls from start to end.
class PlainFile {
 public:
  PlainFile(const fs::path& folder, int64_t bytes)
      : fd_(open(folder.c_str(), O_TMPFILE | O_RDWR | O_DIRECT, 0600)),
        blocks_(bytes / kBlockBytes) {
    require(fd_ >= 0, "cannot open a file for O_DIRECT in that folder");
    at::from_blob(buffer_.data(), {kBlockBytes / 4}).normal_();
    move(pwrite, bytes);
  }
  PlainFile(const PlainFile&) = delete;
  PlainFile& operator=(const PlainFile&) = delete;
  ~PlainFile() { close(fd_); }

  template <class Call>
  void move(Call* call, int64_t bytes) const {
    for (int64_t i = 0; i < bytes / kBlockBytes; ++i) {
      require(call(fd_, buffer_.data(), kBlockBytes, i % blocks_ * kBlockBytes) == kBlockBytes,
              "a plain read or write failed");
    }
  }

 private:
  static constexpr int64_t kBlockBytes = 8 << 20;

  offload::Pages buffer_{kBlockBytes};
  int fd_;
  int64_t blocks_;
};

/// What the page cache holds of the nameless files that this process has open in `folder`.
int64_t cached_bytes(const fs::path& folder) {
  const int64_t page = getpagesize();
  int64_t bytes = 0;
  int files = 0;
  for (const fs::path& link : fs::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (fs::read_symlink(link, closed).parent_path() != folder) continue;
    if (fs::hard_link_count(link) > 0) continue;
    const size_t size = fs::file_size(link);
    void* map = mmap(nullptr, size, PROT_READ, MAP_SHARED, std::stoi(link.filename()), 0);
    std::vector<unsigned char> pages((size + page - 1) / page);
    require(map != MAP_FAILED && mincore(map, size, pages.data()) == 0, "cannot see the cache");
    munmap(map, size);
    bytes += page * std::ranges::count_if(pages, [](unsigned char each) { return each & 1; });
    ++files;
  }
  if (files == 0) throw Error("found no swap file in " + folder.string());
  return bytes;
}

Config nvme_config(const fs::path& folder) {
  Config config = Config::from_string(R"({
    train_micro_batch_size_per_gpu: 1
    gradient_clipping: 1
    optimizer: {type: "AdamW", params: {lr: 1e-5}}
    zero_optimization: {
      stage: 3
      offload_optimizer: {device: "nvme"}
      offload_param: {device: "nvme"}
    }
  })");
  return config.set("zero_optimization.offload_optimizer.nvme_path", folder.string())
      .set("zero_optimization.offload_param.nvme_path", folder.string());
}

bool meets(const char* what, double value, double target) {
  std::printf("%s: %.2f, target %.2f: %s\n", what, value, target,
              value <= target ? "met" : "MISSED");
  return value <= target;
}

bool run_benchmark(const fs::path& folder) {
  const int64_t idle_bytes = offload::resident_bytes();
  const int64_t parameters = kModel.parameter_count();
  std::printf("%.0fM parameters, %.2f GB of state in %s\n", parameters / 1e6,
              parameters * kBytesKept / 1e9, folder.c_str());
  torch::manual_seed(0);
  const auto model = build_deferred([] { return std::make_shared<models::Gpt>(kModel); });
  Engine engine = Engine::initialize(model, nvme_config(folder),
                                     {.world = World::single_process(), .device = at::kCPU});
  int64_t cached = cached_bytes(folder);
  const PlainFile plain(folder, parameters * kBytesKept);

  const at::Tensor row = at::randint(kModel.vocab, {1, kModel.positions + 1});
  std::vector<double> losses;
  std::vector<double> ratios;
  // Round 0 does not count: it reads state that was never written, which costs the disk nothing.
  for (int round = 0; round <= kRounds; ++round) {
    const double passes = seconds_of([&] {
      const at::Tensor loss =
          engine.forward([&] { return model->loss(row.slice(1, 0, -1), row.slice(1, 1)); });
      engine.backward(loss);
      losses.push_back(loss.item<double>());
    });
    cached = std::max(cached, cached_bytes(folder));
    const double update = seconds_of([&] {
      engine.step();
      engine.wait_for_update();
    });
    if (!engine.was_step_applied()) throw Error("an update was skipped");
    cached = std::max(cached, cached_bytes(folder));
    const double baseline = seconds_of([&] {
      plain.move(pread, parameters * kBytesRead);
      plain.move(pwrite, parameters * kBytesWritten);
    });
    if (round > 0) ratios.push_back(update / baseline);
    std::printf("round %d: loss %.3f, passes %.2f s, update %.2f s, plain I/O %.2f s\n", round,
                losses.back(), passes, update, baseline);
    std::fflush(stdout);
  }
  if (!(losses.back() < losses.front())) throw Error("the loss did not fall");

  const int64_t resident = offload::peak_resident_bytes() - idle_bytes;
  std::cout << engine.memory() << '\n';
  std::printf("peak over idle: %.3f GB resident, %.3f GB of swap pages in the page cache\n",
              resident / 1e9, cached / 1e9);
  std::ranges::sort(ratios);
  const bool small = meets("GB over idle", (resident + cached) / 1e9, kMostBytes / 1e9);
  const bool fast = meets("median of update / plain I/O", ratios[kRounds / 2], kMostTimeRatio);
  return small && fast;
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try {
  if (argc > 2 || (argc == 2 && !std::filesystem::is_directory(argv[1]))) {
    std::fprintf(stderr, "usage: %s [FOLDER], which exists and has 13 GB free\n", argv[0]);
    return 2;
  }
  return tessera::run_benchmark(std::filesystem::canonical(argc == 2 ? argv[1] : ".")) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_nvme: %s\n", error.what());
  return 1;
}
