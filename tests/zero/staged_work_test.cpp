#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#include "offload/stream.h"

namespace tessera::offload {
namespace {

/// Work that cannot end by itself: only with patience, or once it is `unblocked`.
struct Errand {
  Stream::Stages stages() {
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
  Stream stream(c10::kCPU, Stream::Issue::from_thread);
  EXPECT_TRUE(stream.run_staged(errand.stages()).passed());
  EXPECT_EQ(errand.ended.get_future().get(), std::this_thread::get_id());
}

TEST(StagedWork, EndsWithoutTheCaller) {
  Stream stream(c10::kCPU, Stream::Issue::from_thread);
  // The second time, the thread may be asleep.
  for (int time = 0; time < 2; ++time) {
    Errand errand;
    auto ended = errand.ended.get_future();
    const Event event = stream.run_staged(errand.stages());
    ASSERT_EQ(ended.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    EXPECT_NE(ended.get(), std::this_thread::get_id());
    event.wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

TEST(StagedWork, KeepsItsOrderAmongOrdinaryWorkHoweverItIsDriven) {
  std::vector<int> order;
  Stream stream(c10::kCPU, Stream::Issue::from_thread);
  for (int job = 0; job < 3000; ++job) {
    auto staged = [&order, job, looks = job % 4](Patience patience) mutable {
      if (patience == Patience::none && looks-- > 0) return false;
      order.push_back(job);
      return true;
    };
    const Event event = job % 7 == 0 ? stream.run([&order, job] { order.push_back(job); })
                                     : stream.run_staged(staged);
    if (job % 3 == 0) stream.poll();
    if (job % 11 == 0) stream.hand_over();
    if (job % 5 == 0) event.wait();
  }
  stream.finish(c10::kCPU);
  EXPECT_EQ(order.size(), 3000);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(StagedWork, ThatThrowsFailsItsFenceAndLaterWork) {
  Errand later;
  Stream stream(c10::kCPU, Stream::Issue::from_thread);
  const Event failed = stream.run_staged([](Patience) -> bool { throw std::range_error("lost"); });
  EXPECT_THROW(stream.run_staged(later.stages()).wait(), std::range_error);
  EXPECT_THROW(failed.wait(), std::range_error);
  EXPECT_THROW(stream.finish(c10::kCPU), std::range_error);
  EXPECT_NO_THROW(stream.run_staged(later.stages()).wait());
}

}  // namespace
}  // namespace tessera::offload
