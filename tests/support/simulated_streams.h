#pragma once

#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <mutex>

/// The streams of the simulated accelerator: queues of work, run by whichever thread forces them.
namespace tessera::testing::simulated {

inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);
inline constexpr c10::StreamId kDefaultStream = 0;

/// A point in a stream: it is reached once the stream's first `position` tasks have run.
struct Mark {
  c10::StreamId stream = kDefaultStream;
  int64_t position = 0;
};

/// Runs with the lock held and with autograd, autocast and interception off. It must not own device
/// memory, or whether that is reused too soon would go unseen.
using Task = std::function<void()>;

/// One lock guards the whole simulator. Every function here takes it.
std::unique_lock<std::recursive_mutex> lock();

/// The calling thread's stream.
c10::StreamId& current_stream();
/// Side streams come round again after 32, as CUDA's do.
c10::StreamId next_side_stream();

void enqueue(c10::StreamId stream, Task task);
/// Runs `stream` to its end, and then `task`.
void run_now(c10::StreamId stream, const Task& task);

Mark end_of(c10::StreamId stream);
bool reached(Mark mark);
/// Like `reached`, but every few refusals it forces the mark, so that a polling loop ends.
bool poll(Mark mark);
/// Runs the work before `mark`, and what that waits for.
void force(Mark mark);
void force_all();

}  // namespace tessera::testing::simulated
