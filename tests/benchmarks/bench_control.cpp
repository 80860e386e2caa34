// The control exchange alone, on many ranks of this machine: what it costs each of them.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <span>

#include "integrations/launch/local_ranks.h"
#include "tests/support/process.h"
#include "zero/comm/backends/host_transport.h"

namespace tessera::bench {
namespace {

constexpr int kExchanges = 20;
constexpr size_t kMessageBytes = 100;

struct Cost {
  int64_t messages = 0;
  int64_t sockets = 0;
  double seconds = 0;
};

Cost cost_of(const zero::Rendezvous& rendezvous) {
  const int64_t inherited = testing::socket_count();
  zero::HostTransport transport(rendezvous);
  const int64_t before = transport.control_messages();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kExchanges; ++i) transport.share(std::string(kMessageBytes, 'x'));
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const Cost cost{(transport.control_messages() - before) / kExchanges,
                  testing::socket_count() - inherited, time.count() / kExchanges};
  transport.share("");
  return cost;
}

bool measure(int ranks, bool shared_memory) {
  void* memory = mmap(nullptr, ranks * sizeof(Cost), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const std::span costs(static_cast<Cost*>(memory), ranks);
  const ReservedPort port;
  std::fflush(nullptr);
  for (int rank = 0; rank < ranks; ++rank) {
    if (fork() != 0) continue;
    costs[rank] = cost_of({.rank = rank,
                           .size = ranks,
                           .host = "127.0.0.1",
                           .port = port.number(),
                           .timeout = std::chrono::minutes(2),
                           .shared_memory = shared_memory});
    _exit(0);
  }
  bool holds = true;
  for (int status = 0; wait(&status) > 0;) holds &= status == 0;
  const auto most = [&](auto Cost::*figure) { return std::ranges::max(costs, {}, figure).*figure; };
  const int doublings = std::countr_zero<unsigned>(ranks);
  // Each doubling adds two neighbours, with three connections each at most.
  holds &= most(&Cost::messages) == doublings && most(&Cost::sockets) <= 6 * int64_t{doublings};
  std::printf("%5d  %-14s %8ld %8ld %8.2f%s\n", ranks, shared_memory ? "shared memory" : "TCP",
              most(&Cost::messages), most(&Cost::sockets), 1e3 * most(&Cost::seconds),
              holds ? "" : "  MISSED");
  munmap(memory, costs.size_bytes());
  return holds;
}

}  // namespace
}  // namespace tessera::bench

int main() {
  std::printf("ranks  over           messages  sockets       ms\n");
  bool holds = true;
  for (const bool shared_memory : {false, true}) {
    for (const int ranks : {4, 16, 64, 256}) holds &= tessera::bench::measure(ranks, shared_memory);
  }
  return holds ? 0 : 1;
}
