// Prints how many GPUs LibTorch can use.

#include <torch/cuda.h>

#include <cstdio>

int main() { std::printf("%d\n", static_cast<int>(torch::cuda::device_count())); }
