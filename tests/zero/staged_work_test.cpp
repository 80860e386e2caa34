#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#include "offload/queue.h"

namespace tessera::offload {
namespace {

/// Work that cannot end by itself: only with patience, or once it is `unblocked`.
struct Errand {
  Queue::Stages stages() {
    return [this](Patience patience) {
      if (patience == Patience::none && !unblocked) return false;
      ended.set_value(std::this_thread::get_id());
      return true;
    };
  }

  std::atomic<bool> unblocked = false;
  std::promise<std::thread::id> ended;
};

TEST(StagedWork, RunsOnTheCallersThreadIfItNeedNotWait) {
  Errand errand;
  errand.unblocked = true;
  Queue queue(c10::kCPU, Queue::Issue::from_thread);
  EXPECT_TRUE(queue.run_staged(errand.stages()).passed());
  EXPECT_EQ(errand.ended.get_future().get(), std::this_thread::get_id());
}

TEST(StagedWork, EndsWithoutTheCaller) {
  Queue queue(c10::kCPU, Queue::Issue::from_thread);
  // The second time, the thread may be asleep.
  for (int time = 0; time < 2; ++time) {
    Errand errand;
    auto ended = errand.ended.get_future();
    const Fence fence = queue.run_staged(errand.stages());
    ASSERT_EQ(ended.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    EXPECT_NE(ended.get(), std::this_thread::get_id());
    fence.wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

TEST(StagedWork, KeepsItsOrderAmongOrdinaryWorkHoweverItIsDriven) {
  std::vector<int> order;
  Queue queue(c10::kCPU, Queue::Issue::from_thread);
  for (int job = 0; job < 3000; ++job) {
    auto staged = [&order, job, looks = job % 4](Patience patience) mutable {
      if (patience == Patience::none && looks-- > 0) return false;
      order.push_back(job);
      return true;
    };
    const Fence fence = job % 7 == 0 ? queue.run([&order, job] { order.push_back(job); })
                                     : queue.run_staged(staged);
    if (job % 3 == 0) queue.poll();
    if (job % 11 == 0) queue.hand_over();
    if (job % 5 == 0) fence.wait();
  }
  queue.finish(c10::kCPU);
  EXPECT_EQ(order.size(), 3000);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(StagedWork, ThatThrowsFailsItsFenceAndLaterWork) {
  Errand later;
  Queue queue(c10::kCPU, Queue::Issue::from_thread);
  const Fence failed = queue.run_staged([](Patience) -> bool { throw std::range_error("lost"); });
  EXPECT_THROW(queue.run_staged(later.stages()).wait(), std::range_error);
  EXPECT_THROW(failed.wait(), std::range_error);
  EXPECT_THROW(queue.finish(c10::kCPU), std::range_error);
  EXPECT_NO_THROW(queue.run_staged(later.stages()).wait());
}

}  // namespace
}  // namespace tessera::offload
