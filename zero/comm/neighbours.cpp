#include "zero/comm/neighbours.h"

#include <sched.h>

#include <cstring>
#include <string>
#include <vector>

#include "zero/comm/message.h"
#include "zero/comm/sockets.h"

namespace tessera::zero {

Neighbours find_neighbours(int rank, const Share& share) {
  const std::string own_machine = machine_identity();
  cpu_set_t own_cores;
  if (sched_getaffinity(0, sizeof(own_cores), &own_cores) != 0) {
    std::memset(&own_cores, 0xff, sizeof(own_cores));
  }
  const std::vector<std::string> all = share(pack(own_machine, own_cores));
  Neighbours found{.count = 0, .sharers_of_cores = 0};
  for (int peer = 0; peer < std::ssize(all); ++peer) {
    std::string machine;
    cpu_set_t cores;
    unpack(all[peer], machine, cores);
    if (machine != own_machine) continue;
    ++found.count;
    if (peer < rank) ++found.place;
    CPU_AND(&cores, &cores, &own_cores);
    if (CPU_COUNT(&cores) > 0) ++found.sharers_of_cores;
  }
  return found;
}

}  // namespace tessera::zero
