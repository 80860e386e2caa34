#include "zero/comm/neighbours.h"

#include <sched.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "zero/comm/message.h"
#include "zero/comm/sockets.h"

namespace tessera::zero {

Neighbours find_neighbours(int rank, const Share& share) {
  const char* named = std::getenv("TESSERA_MACHINE");
  const std::string own_machine = named != nullptr && *named != '\0' ? named : machine_identity();
  cpu_set_t own_cores;
  if (sched_getaffinity(0, sizeof(own_cores), &own_cores) != 0) {
    std::memset(&own_cores, 0xff, sizeof(own_cores));
  }
  const std::vector<std::string> all = share(pack(own_machine, own_cores));
  std::map<std::string, int> numbers;
  std::vector<int> machines;
  int sharers_of_cores = 0;
  for (const std::string& each : all) {
    std::string machine;
    cpu_set_t cores;
    unpack(each, machine, cores);
    machines.push_back(numbers.try_emplace(machine, numbers.size()).first->second);
    CPU_AND(&cores, &cores, &own_cores);
    if (machine == own_machine && CPU_COUNT(&cores) > 0) ++sharers_of_cores;
  }
  return {{machines, rank}, sharers_of_cores};
}

}  // namespace tessera::zero
