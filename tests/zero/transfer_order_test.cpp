// Each test sets up an order that only one wait makes right. Streams run late, and the threads
// behind swap files and the collectives are held up, so that whatever can be overtaken is.

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <array>
#include <atomic>
#include <thread>

#include "offload/host_copy.h"
#include "tests/support/ranks.h"
#include "tests/support/simulated_device.h"
#include "zero/updater.h"

namespace tessera::offload {
namespace {

constexpr Range kAll{0, 2048};

class TransferOrder : public ::testing::Test {
 protected:
  explicit TransferOrder(bool synchronous = false)
      : context({.device = device,
                 .pin_memory = false,
                 .chunk_numel = kAll.size(),
                 .buffer_count = 2,
                 .synchronous = synchronous,
                 .spans = [this](const Span& span) { after_work(span.lane); }}) {
    testing::set_stream_order(testing::StreamOrder::late);
  }
  void TearDown() override { context.drain(); }

  static at::Tensor filled(float value) { return at::full({kAll.size()}, value); }
  static bool holds(const at::Tensor& values, float value) {
    return values.cpu().equal(filled(value));
  }

  Array& array_of(float value, const Placement& placement) {
    Array& array = arrays.emplace_back(context, MemoryKind::masters, placement, at::kFloat, kAll);
    array.write(kAll, filled(value));
    context.drain();
    return array;
  }
  static at::Tensor contents(Array& array) { return zero::read_floats(array, kAll, at::kCPU); }

  /// Keeps the thread that reads files, or the one that writes, busy for a while.
  void hold_up(Lane lane) {
    slow(lane) = true;
    if (lane == Lane::writes) return ballast.write(kAll, filled(0));
    ballast.lease(kAll, Access::read, at::kCPU).finish();
  }

  /// Makes what `work` issues wait on a stream that nothing else forces.
  void on_side_stream(const std::function<void()>& work) { side.run(work, {Event::now(device)}); }

  static void overwrite(Array& array, float value) {
    Lease lease = array.lease(kAll, Access::modify, at::kCPU);
    lease[kAll].fill_(value);
    lease.finish();
  }

  /// Whether the next work of that lane takes long.
  std::atomic<bool>& slow(Lane lane) { return slow_lanes.at(static_cast<size_t>(lane)); }

  void after_work(Lane lane) {
    // Only then, since asking a late stream a few times makes it run.
    if (context.options().synchronous && !Event::now(device).passed()) ++reported_early;
    if (slow(lane).exchange(false)) std::this_thread::sleep_for(std::chrono::milliseconds(40));
    ++reported;
  }

  const at::Device device = testing::simulated_device();
  const testing::TemporaryFolder folder;
  const Placement on_host{};
  const Placement on_device{device};
  const Placement in_file{.file = std::make_shared<SwapFile>(SwapOptions{folder.path()})};
  std::array<std::atomic<bool>, 5> slow_lanes{};
  std::atomic<int> reported = 0;
  std::atomic<int> reported_early = 0;
  OffloadContext context;
  Stream side{device, Stream::Issue::inline_};
  Array ballast{context, MemoryKind::buffers, in_file, at::kFloat, kAll};
  std::deque<Array> arrays;
};

TEST_F(TransferOrder, ALeaseSeesTheWriteBeforeIt) {
  for (const Placement& placement : {on_host, in_file, on_device}) {
    Array& array = array_of(1, placement);
    hold_up(Lane::writes);
    if (array.rests_on(at::kCPU)) {
      array.accumulate(kAll, filled(2), 1, /*keep=*/false);
    } else {
      overwrite(array, 2);
    }
    Lease lease = array.lease(kAll, Access::read, at::kCPU);
    EXPECT_TRUE(holds(lease[kAll], 2));
    lease.finish();
  }
}

TEST_F(TransferOrder, AnArrayMovesBetweenAnyTiersWithItsLastWrite) {
  for (const Placement& from : {on_host, in_file, on_device}) {
    for (const Placement& to : {on_host, in_file, on_device}) {
      Array& array = array_of(1, from);
      hold_up(Lane::writes);
      overwrite(array, 2);
      const MemoryReport before = context.tracker().report();
      array.move_to(to);
      EXPECT_TRUE(holds(contents(array), 2));
      const auto gain = [&](const Placement& place) {
        return context.tracker().report().of(MemoryKind::masters, place.tier()).bytes -
               before.of(MemoryKind::masters, place.tier()).bytes;
      };
      EXPECT_EQ(gain(to), from == to ? 0 : array.bytes());
      EXPECT_EQ(gain(from), -gain(to));
    }
  }
}

TEST_F(TransferOrder, AnOverwriteFollowsTheDevicesOwnWork) {
  Array& array = array_of(1, on_device);
  array[kAll].add_(1);
  Lease lease = array.lease(kAll, Access::overwrite, at::kCPU);
  lease[kAll].fill_(7);
  lease.finish();
  for (const Event& upload : array.pending(kAll, Access::read)) upload.wait();
  EXPECT_TRUE(holds(contents(array), 7));
}

TEST_F(TransferOrder, TheDeviceMayReuseWhatItHasWritten) {
  Array& file = array_of(1, in_file);
  const at::Tensor values = filled(2).to(device);
  hold_up(Lane::writes);
  file.write(kAll, values);
  EXPECT_TRUE(holds(values.fill_(3), 3));
  EXPECT_TRUE(holds(contents(file), 2));

  Array& host = array_of(1, on_host);
  Lease lease = host.lease(kAll, Access::overwrite, device);
  const at::Tensor copy = lease[kAll].fill_(2);
  hold_up(Lane::writes);
  lease.finish();
  EXPECT_TRUE(holds(copy.fill_(3), 3));
  EXPECT_TRUE(holds(contents(host), 2));
}

TEST_F(TransferOrder, AHostCopyKeepsItsMemoryUntilItIsFilled) {
  const at::Tensor values = filled(1).to(device);
  const Event before = Event::now(device);
  std::ignore = HostCopy(values);
  EXPECT_TRUE(before.passed());
}

TEST_F(TransferOrder, AHostCopyHasWhatItsStreamLeft) {
  const at::Tensor values = filled(1).to(device).add_(1);
  const HostCopy copy(values);
  values.add_(1);
  EXPECT_TRUE(copy.get().equal(filled(2)));
}

TEST_F(TransferOrder, ADownloadFollowsTheDevicesOwnWork) {
  Array& array = array_of(1, on_device);
  array[kAll].add_(1);
  EXPECT_TRUE(holds(array.lease(kAll, Access::read, at::kCPU)[kAll], 2));
}

TEST_F(TransferOrder, ALeaseThatNobodyLooksAtChangesNothing) {
  for (const Placement& placement : {in_file, on_device}) {
    Array& array = array_of(7, placement);
    for (int i = 0; i < 8; ++i) overwrite(ballast, 0);  // Leaves no 7 in any buffer.
    hold_up(Lane::reads);
    array.lease(kAll, Access::modify, at::kCPU).finish();
    EXPECT_TRUE(holds(contents(array), 7));
  }
}

TEST_F(TransferOrder, ABufferIsNotReusedWhileADownloadFillsIt) {
  Array& source = array_of(1, on_device);
  Array& target = array_of(0, on_host);
  source.lease(kAll, Access::read, at::kCPU).finish();
  hold_up(Lane::writes);
  target.accumulate(kAll, filled(2), 1, /*keep=*/false);
  testing::set_stream_order(testing::StreamOrder::late);  // Runs the download, if nothing has.
  EXPECT_TRUE(holds(contents(target), 2));
}

TEST_F(TransferOrder, ABufferIsNotReusedWhileAnUploadReadsIt) {
  Array& first = array_of(1, in_file);
  Array& second = array_of(2, in_file);
  const at::Tensor out = at::empty({kAll.size()}, device);
  first.read(kAll, out);
  for (int i = 0; i < 8; ++i) contents(second);
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(TransferOrder, AWriteWaitsForAnUploadOfTheOldValues) {
  for (const bool accumulates : {false, true}) {
    Array& array = array_of(1, on_host);
    const at::Tensor out = at::empty({kAll.size()}, device);
    on_side_stream([&] { array.read(kAll, out); });
    accumulates ? void(array.accumulate(kAll, filled(1), 1, /*keep=*/true))
                : array.write(kAll, filled(2));
    EXPECT_TRUE(holds(contents(array), 2));
    side.finish(device);
    EXPECT_TRUE(holds(out, 1));
  }
}

TEST_F(TransferOrder, ASumInAFileNeedsNoBufferOfTheWritesQueuedBehindIt) {
  for (int i = 0; i < 8; ++i) array_of(0, in_file);  // One for each swap buffer.
  Array& sum = array_of(1, in_file);
  hold_up(Lane::writes);
  sum.accumulate(kAll, filled(2), 1, /*keep=*/true);
  for (int i = 0; i < 8; ++i) overwrite(arrays[i], 5);
  EXPECT_TRUE(holds(contents(sum), 3));
}

TEST_F(TransferOrder, FinishJoinsBothThreads) {
  for (const Lane lane : {Lane::reads, Lane::writes}) {
    reported = 0;
    hold_up(lane);
    context.finish();
    EXPECT_EQ(reported, 1);
  }
}

TEST_F(TransferOrder, FinishJoinsBothStreams) {
  Array& array = array_of(1, on_device);
  Lease old = array.lease(kAll, Access::read, at::kCPU);
  context.finish();
  EXPECT_TRUE(holds(array[kAll].fill_(2), 2));
  EXPECT_TRUE(holds(old[kAll], 1));

  overwrite(array, 3);
  context.finish();
  EXPECT_TRUE(holds(array[kAll], 3));
}

TEST_F(TransferOrder, DrainLeavesNothingOnItsWay) {
  Array& array = array_of(1, on_host);
  const at::Tensor out = at::empty({kAll.size()}, device);
  array.read(kAll, out);
  hold_up(Lane::writes);
  context.drain();
  EXPECT_EQ(reported, 1);
  array[kAll].fill_(2);
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(TransferOrder, AQueueEndsAfterItsWork) {
  const at::Tensor values = at::zeros({kAll.size()}, device);
  Stream(device, Stream::Issue::inline_).run([&] { values.fill_(1); }, {Event::now(device)});
  EXPECT_TRUE(holds(values, 1));
}

class SynchronousOrder : public TransferOrder {
 protected:
  SynchronousOrder() : TransferOrder(/*synchronous=*/true) {}
};

TEST_F(SynchronousOrder, ATransferIsOverWhenItIsReportedAndReturns) {
  hold_up(Lane::writes);
  EXPECT_EQ(reported, 1);
  overwrite(array_of(1, on_device), 2);
  EXPECT_EQ(reported_early, 0);
}

TEST_F(SynchronousOrder, ACollectiveIsOverWhenItIsReportedAndReturns) {
  zero::Ranks ranks({}, 0);
  zero::Communicator communicator(ranks, {.stage = 3, .device = device}, context);
  zero::Unit unit(context, {.name = "unit", .numel = kAll.size()},
                  {.placement = {.weights = on_device}});
  slow(Lane::collectives) = true;
  const Event done = communicator.gather_weights(unit, at::empty({kAll.size()}, device));
  EXPECT_EQ(reported, 1);
  done.wait();
  EXPECT_EQ(reported_early, 0);
}

// As an opaque optimizer's write to another parameter of the unit does.
TEST_F(TransferOrder, AnOverlappedUpdateFollowsTheDevicesOwnWork) {
  zero::Ranks ranks({}, 0);
  const zero::Plan plan{.stage = 2,
                        .device = device,
                        .offloaded_state = on_host,
                        .unit_numel = kAll.size(),
                        .overlaps_update = true};
  const std::vector<zero::ParameterSpec> specs{{.name = "weight", .tensor = filled(1)}};
  zero::Shards shards(ranks, plan, context);
  zero::Updater updater(shards);
  ranks.order().call({.name = "fill"}, [&] {
    shards.fill(specs, zero::plan_units(specs, plan),
                [](const zero::Parameter& each) { return each.tensor; });
  });
  context.drain();
  Array& weights = shards.units()[0].weights();
  weights[kAll].fill_(4);
  const std::optional halving(zero::Assignment{kernels::Sgd{.lr = 1, .weight_decay = 0.5}});
  updater.update({&halving, 1}, std::array{0});
  updater.wait();
  EXPECT_TRUE(holds(contents(weights), 2));
  context.drain();
}

// So that it is `initialize` that throws if they cannot be.
TEST_F(TransferOrder, TheFirstWeightsAreWrittenWhenTheShardsAreFilled) {
  zero::Ranks ranks({}, 0);
  const zero::Plan plan{.stage = 3, .offloaded_weights = in_file, .unit_numel = kAll.size()};
  const std::vector<zero::ParameterSpec> specs{{.name = "weight", .tensor = filled(1)}};
  zero::Shards shards(ranks, plan, context);
  slow(Lane::writes) = true;
  ranks.order().call({.name = "fill"}, [&] {
    shards.fill(specs, zero::plan_units(specs, plan),
                [](const zero::Parameter& each) { return each.tensor; });
  });
  EXPECT_EQ(reported, 1);
  context.drain();
}

}  // namespace
}  // namespace tessera::offload
