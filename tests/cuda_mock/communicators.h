#pragma once

#include <nccl.h>

#include <string>

#include "tests/cuda_mock/mock.h"

struct ncclComm {
  std::string name;  ///< The same on all its ranks, and unique.
  int size;
  int rank;
  int device;
  bool open = true;
  int splits = 0;
};

namespace mock {

bool is_open(ncclComm_t comm);

/// Adds to the hash of the order in which this rank has used its communicators.
void note_in_order(ncclComm_t comm, size_t bytes);

inline ncclResult_t refuse_nccl(const char* function, const char* problem,
                                ncclResult_t error = ncclInvalidArgument) {
  complain(function, problem);
  return error;
}

}  // namespace mock
