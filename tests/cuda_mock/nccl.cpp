// NCCL's operations. They are checked and counted, but nothing passes between ranks and nothing
// waits. Each link's message sizes are hashed in order, so that two ranks' reports show whether
// they matched. So are the collectives of all communicators together.

#include <algorithm>

#include "tests/cuda_mock/communicators.h"

using namespace mock;

namespace {

thread_local int depth = 0;
thread_local ncclComm_t grouped = nullptr;
thread_local cudaStream_t grouped_stream = nullptr;

constexpr struct {
  const char* name;
  size_t width;
} kTypes[] = {{"i8", 1},  {"u8", 1},  {"i32", 4}, {"u32", 4},  {"i64", 8},  {"u64", 8},
              {"f16", 2}, {"f32", 4}, {"f64", 8}, {"bf16", 2}, {"e4m3", 1}, {"e5m2", 1}};

struct Buffer {
  const void* data;
  bool per_rank = false;
};

/// `peer` is the other rank or the root. The bytes counted are those of the largest buffer.
ncclResult_t operation(const std::string& kind, std::initializer_list<Buffer> buffers, size_t numel,
                       ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  const Lock lock;
  if (!is_open(comm)) return refuse_nccl(kind.c_str(), "not an open communicator");
  if (peer < 0 || peer >= comm->size) return refuse_nccl(kind.c_str(), "no such rank");
  if (type < 0 || type >= ncclNumTypes) return refuse_nccl(kind.c_str(), "no such type");
  if (device_of(stream) != comm->device)
    return refuse_nccl(kind.c_str(), "another device's stream");
  size_t largest = 0;
  for (const Buffer& buffer : buffers) {
    const size_t bytes = numel * kTypes[type].width * (buffer.per_rank ? comm->size : 1);
    const Range range = range_of(buffer.data, bytes);
    if (bytes != 0 && (range.kind != Kind::device || range.device != comm->device)) {
      return refuse_nccl(kind.c_str(), "a buffer is not on the communicator's device");
    }
    largest = std::max(largest, bytes);
  }
  const std::string self = std::to_string(comm->rank), other = std::to_string(peer);
  const std::string link = kind == "send"   ? self + ">" + other
                           : kind == "recv" ? other + ">" + self
                                            : "all";
  int64_t& hash = state().counts["link." + comm->name + "." + link];
  hash = (hash * 31 + largest + 1) % 1000000007;
  if (link == "all") note_in_order(comm, largest);
  count("nccl." + kind + "." + kTypes[type].name, stream, largest,
        (comm->name + " " + link).c_str());
  if (state().link != Link::sound) stall(stream);
  if (depth == 0) count("nccl_launch", stream, 0, comm->name.c_str());
  if (depth > 0) {
    grouped = comm;
    grouped_stream = stream;
  }
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void*, ncclDataType_t, ncclScalarResidence_t,
                                      ncclComm_t) {
  return *op = ncclSum, ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  const Lock lock;
  if (depth == 0) return refuse_nccl(__func__, "no group is open");
  if (--depth == 0 && grouped != nullptr) {
    count("nccl_launch", grouped_stream, 0, grouped->name.c_str());
    grouped = nullptr;
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t numel, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return operation("send", {{data}}, numel, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, size_t numel, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return operation("recv", {{data}}, numel, type, peer, comm, stream);
}

ncclResult_t ncclBcast(void* data, size_t numel, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return operation("broadcast", {{data}}, numel, type, root, comm, stream);
}

ncclResult_t ncclBroadcast(const void*, void* to, size_t numel, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return operation("broadcast", {{to}}, numel, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void*, size_t numel, ncclDataType_t type, ncclRedOp_t,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return operation("reduce", {{from}}, numel, type, root, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t numel, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return operation("all_reduce", {{from}, {to}}, numel, type, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t numel, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return operation("all_gather", {{from}, {to, true}}, numel, type, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t numel, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return operation("reduce_scatter", {{from, true}, {to}}, numel, type, 0, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t numel, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return operation("all_to_all", {{from, true}, {to, true}}, numel, type, 0, comm, stream);
}

}  // extern "C"
