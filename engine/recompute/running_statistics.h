#pragma once

#include <functional>

namespace tessera {

/// Runs `fn`, then undoes what it did to the running statistics and batch counts of BatchNorm and
/// InstanceNorm. It observes operators as a profiler does, so interception goes on undisturbed.
void keeping_running_statistics(const std::function<void()>& fn);

}  // namespace tessera
