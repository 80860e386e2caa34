// Linked into the test programs for the CPU, which may also be started without ctest.

#include <cstdlib>

namespace {

[[maybe_unused]] const int kHidden = setenv("CUDA_VISIBLE_DEVICES", "", 1);

}  // namespace
