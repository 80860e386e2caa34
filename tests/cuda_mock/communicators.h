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

inline ncclResult_t refuse_nccl(const char* function, const char* problem,
                                ncclResult_t error = ncclInvalidArgument) {
  complain(function, problem);
  return error;
}

}  // namespace mock
