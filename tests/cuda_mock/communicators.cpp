// NCCL's communicators. As with the real one, making or splitting one waits for all its ranks.

#include "tests/cuda_mock/communicators.h"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "tests/cuda_mock/meeting.h"

using namespace mock;

namespace {

std::set<ncclComm_t>& communicators() {
  static auto* const all = new std::set<ncclComm_t>;
  return *all;
}

/// Equal for two ranks that NCCL would take to be on one GPU.
int64_t gpu_identity() {
  char machine[256] = {};
  gethostname(machine, sizeof(machine) - 1);
  const char* host = getenv("NCCL_HOSTID");
  return std::hash<std::string>()(std::to_string(physical_device(current_device)) + " " +
                                  (host != nullptr ? host : machine));
}

ncclResult_t create(ncclComm_t* comm, const ncclComm& made) {
  communicators().insert(*comm = new ncclComm(made));
  count("nccl_init", nullptr, 0, made.name.c_str());
  return ncclSuccess;
}

ncclResult_t end(const char* how, ncclComm_t comm) {
  const Lock lock;
  if (comm == nullptr) return ncclSuccess;
  if (!is_open(comm)) return refuse_nccl(how, "not an open communicator");
  if (unloaded()) return refuse_nccl(how, "the driver has unloaded", ncclUnhandledCudaError);
  comm->open = false;
  state().link = Link::sound;  // Its kernels return.
  count(how, nullptr, 0, comm->name.c_str());
  return ncclSuccess;
}

}  // namespace

bool mock::is_open(ncclComm_t comm) { return communicators().contains(comm) && comm->open; }

void mock::note_in_order(ncclComm_t comm, size_t bytes) {
  int64_t& hash = state().counts["link.every.all"];
  hash = (hash * 31 + std::hash<std::string>()(comm->name) % 65521 + bytes) % 1000000007;
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  return *version = setting("MOCK_NCCL_VERSION", NCCL_VERSION_CODE), ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) { return "see the mock's message"; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) { return end("nccl_abort", comm); }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end("nccl_destroy", comm); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  unsigned number = 0;
  if (getrandom(&number, sizeof(number), 0) < 0) return ncclSystemError;
  *id = {};
  snprintf(id->internal, sizeof(id->internal), "%08x", number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  {
    const Lock lock;
    if (config != nullptr && (config->size != sizeof(*config) || config->magic != 0xcafebeef)) {
      return refuse_nccl(__func__, "the config is not of this nccl.h");
    }
    if (rank < 0 || rank >= size) return refuse_nccl(__func__, "no such rank");
  }
  const std::vector<Word> gpus = meet(id.internal, size, rank, {gpu_identity()});
  const Lock lock;
  if (gpus.empty()) return ncclRemoteError;
  if (std::ssize(std::set(gpus.begin(), gpus.end())) != size) {
    return refuse_nccl(__func__, "two ranks share a device", ncclInvalidUsage);
  }
  create(comm, {id.internal, size, rank, current_device});
  if (size > 1) note_in_order(*comm, 0);  // It may wait for the device's kernels.
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  std::string name;
  {
    const Lock lock;
    if (!is_open(parent)) return refuse_nccl(__func__, "not an open communicator");
    name = parent->name + "/" + std::to_string(++parent->splits);
  }
  const std::vector<Word> wishes = meet(name, parent->size, parent->rank, {color, key});
  const Lock lock;
  *comm = nullptr;
  if (wishes.empty()) return ncclRemoteError;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  // The ranks of a colour are in the order of their keys, and then of their old ranks.
  ncclComm made{name + ":" + std::to_string(color), 0, 0, parent->device};
  for (int other = 0; other < parent->size; ++other) {
    const auto [its_color, its_key] = wishes[other];
    if (its_color != color) continue;
    ++made.size;
    if (its_key < key || (its_key == key && other < parent->rank)) ++made.rank;
  }
  return create(comm, made);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const Lock lock;
  *error = state().link == Link::failed ? ncclRemoteError : ncclSuccess;
  return is_open(comm) ? ncclSuccess : refuse_nccl(__func__, "not an open communicator");
}

/// For a program that finds it with dlsym: from now on NCCL's kernels wait until a communicator is
/// aborted, as for a lost rank. NCCL itself knows of the loss only if it is `noticed`.
void mock_cut_link(bool noticed) {
  const Lock lock;
  state().link = noticed ? Link::failed : Link::silent;
}

}  // extern "C"
