#include "tests/support/simulated_streams.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <deque>
#include <utility>

#include "tests/support/simulated_device.h"

namespace tessera::testing::simulated {
namespace {

constexpr c10::StreamId kSideStreams = 32;
constexpr int kPollsBeforeProgress = 4;

struct StreamQueue {
  std::deque<Task> tasks;
  int64_t done = 0;
  int polls = 0;
};

struct Streams {
  std::recursive_mutex mutex;
  std::array<StreamQueue, 1 + kSideStreams> queues;
  StreamOrder order = StreamOrder::late;
  c10::StreamId last_side_stream = kDefaultStream;
};

// Never destroyed: tensors may be freed during exit.
Streams& streams() {
  static auto* const instance = new Streams;
  return *instance;
}

// A task behaves the same whichever thread happens to force it.
void execute(const Task& task) {
  const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::NoGradGuard no_grad;
  task();
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(streams().mutex); }

c10::StreamId& current_stream() {
  thread_local c10::StreamId stream = kDefaultStream;
  return stream;
}

c10::StreamId next_side_stream() {
  const auto held = lock();
  c10::StreamId& last = streams().last_side_stream;
  last = last % kSideStreams + 1;
  return last;
}

void enqueue(c10::StreamId stream, Task task) {
  const auto held = lock();
  streams().queues.at(stream).tasks.push_back(std::move(task));
  if (streams().order == StreamOrder::early && stream != kDefaultStream) force(end_of(stream));
}

void run_now(c10::StreamId stream, const Task& task) {
  const auto held = lock();
  force(end_of(stream));
  execute(task);
}

Mark end_of(c10::StreamId stream) {
  const auto held = lock();
  const StreamQueue& queue = streams().queues.at(stream);
  return {.stream = stream, .position = queue.done + std::ssize(queue.tasks)};
}

bool reached(Mark mark) {
  const auto held = lock();
  return streams().queues.at(mark.stream).done >= mark.position;
}

bool poll(Mark mark) {
  const auto held = lock();
  if (reached(mark)) return true;
  if (++streams().queues.at(mark.stream).polls < kPollsBeforeProgress) return false;
  force(mark);
  return true;
}

void force(Mark mark) {
  const auto held = lock();
  StreamQueue& queue = streams().queues.at(mark.stream);
  while (queue.done < mark.position) {
    const Task task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    ++queue.done;
    queue.polls = 0;
    execute(task);
  }
}

void force_all() {
  const auto held = lock();
  for (c10::StreamId stream = 0; stream <= kSideStreams; ++stream) force(end_of(stream));
}

}  // namespace tessera::testing::simulated

namespace tessera::testing {

void set_stream_order(StreamOrder order) {
  const auto held = simulated::lock();
  simulated::force_all();
  simulated::streams().order = order;
}

}  // namespace tessera::testing
