#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <vector>

#include "tests/kernels/fixture.h"

namespace tessera::kernels {
namespace {

/// The arrays of one update. Shards of one length hold the same values, at different alignments.
struct Shard {
  Shard(const Backend& backend, int64_t numel, Dtype gradient_dtype, Dtype weight_dtype,
        std::mt19937& shifts)
      : gradient(backend, gradient_dtype, numel, shift(shifts)),
        master(backend, Dtype::fp32, numel, shift(shifts)),
        weights(backend, weight_dtype, numel, shift(shifts)) {
    for (int slot = 0; slot < kStateSlots; ++slot) {
      state.emplace_back(backend, Dtype::fp32, numel, shift(shifts));
    }
    std::mt19937 values(numel);
    gradient.randomize(values);
    master.randomize(values);
    for (int64_t i = 0; i < numel; ++i) weights.set(i, master[i]);
  }

  static int64_t shift(std::mt19937& shifts) { return shifts() % 2 * (shifts() % 16); }

  UpdateJob job(const Rule& rule, int64_t step, int64_t begin = 0) const {
    return {.rule = rule,
            .step = step,
            .numel = master.numel() - begin,
            .gradient = gradient.input(begin),
            .gradient_weight = 0.75,
            .gradient_scale = -0.5,
            .master = master.floats(begin),
            .state = {state[0].floats(begin), state[1].floats(begin), state[2].floats(begin)},
            .weights = weights.output(begin)};
  }

  bool same_bits_as(const Shard& other) const {
    return master.bytes() == other.master.bytes() && weights.bytes() == other.weights.bytes() &&
           std::equal(state.begin(), state.end(), other.state.begin(),
                      [](const Array& a, const Array& b) { return a.bytes() == b.bytes(); });
  }

  Array gradient;
  Array master;
  Array weights;
  std::vector<Array> state;
};

/// Runs `job`, which covers `shard`, and compares every array with the reference.
void check_update(const Backend& backend, const Shard& shard, const UpdateJob& job) {
  const Dtype dtype = shard.weights.dtype();
  std::vector<reference::Element> expected;
  for (int64_t i = 0; i < job.numel; ++i) {
    const bool edited =
        job.adopt_edits && shard.weights[i] != reference::nearest(shard.master[i], dtype);
    const reference::Element before{edited ? shard.weights[i] : shard.master[i],
                                    {shard.state[0][i], shard.state[1][i], shard.state[2][i]}};
    expected.push_back(reference::updated(
        before, job.gradient_scale * job.gradient_weight * shard.gradient[i], job.rule, job.step));
  }
  const std::vector<std::byte> old_weights = shard.weights.bytes();
  backend.update({&job, 1}, 1);

  // A few roundings of fp32. RMSprop's buffer magnifies that of a small gradient by up to 1 / eps.
  const auto slack = [](double value) { return 4e-6 * (1 + std::abs(value)); };
  for (int64_t i = 0; i < job.numel; ++i) {
    ASSERT_NEAR(shard.master[i], expected[i].weight, slack(expected[i].weight) / 4) << "at " << i;
    for (int slot = 0; slot < kStateSlots; ++slot) {
      const double value = expected[i].state[slot];
      ASSERT_NEAR(shard.state[slot][i], value, slack(value)) << "slot " << slot << " at " << i;
    }
    if (job.weights.data != nullptr) {
      ASSERT_EQ(shard.weights[i], reference::nearest(shard.master[i], dtype)) << "at " << i;
    }
  }
  if (job.weights.data == nullptr) {
    ASSERT_EQ(shard.weights.bytes(), old_weights);
  }
}

TEST_P(Kernels, UpdateMatchesTheReferenceForEveryRuleOptionAndDtype) {
  const std::vector<Rule> rules = reference::all_rules();
  for (size_t r = 0; r < rules.size(); ++r) {
    for (size_t variant = 0; variant < kLengths.size(); ++variant) {
      SCOPED_TRACE(testing::Message() << "rule " << r << ", variant " << variant);
      // Three gradient dtypes, by three weight dtypes or none; the lengths rotate with the rule.
      const int64_t numel = kLengths[(variant + r) % kLengths.size()];
      Shard shard(backend(), numel, kDtypes[variant % 3], kDtypes[variant / 3 % 3], random());
      for (int64_t step = 1; step <= 3; ++step) {
        shard.gradient.randomize(random());
        UpdateJob job = shard.job(rules[r], step);
        if (variant / 3 == 3) job.weights = {};
        ASSERT_NO_FATAL_FAILURE(check_update(backend(), shard, job));
      }
    }
  }
}

TEST_P(Kernels, UpdateNeedsOnlyTheStateThatTheRuleNames) {
  for (const Rule& rule : reference::all_rules()) {
    const Shard shard(backend(), 37, Dtype::fp32, Dtype::bf16, random());
    UpdateJob job = shard.job(rule, 1);
    for (int slot = 0; slot < kStateSlots; ++slot) {
      if (!state_spec(rule).uses(slot)) job.state[slot] = nullptr;
    }
    ASSERT_NO_FATAL_FAILURE(check_update(backend(), shard, job));
  }
}

TEST_P(Kernels, UpdateAdoptsEditedWeightsOnlyWhenAsked) {
  for (const Dtype dtype : kDtypes) {
    for (const bool adopt : {false, true}) {
      Shard shard(backend(), 133, Dtype::bf16, dtype, random());
      for (int64_t i = 0; i < 133; i += 3) shard.weights.set(i, 0.25 * shard.master[i]);
      UpdateJob job = shard.job(Adam{.weight_decay = 0.1, .decoupled_decay = false}, 1);
      job.adopt_edits = adopt;
      ASSERT_NO_FATAL_FAILURE(check_update(backend(), shard, job));
    }
  }
}

TEST_P(Kernels, UpdateTakesASignFlippedZeroForAnEditButNotAnUnderflow) {
  Shard shard(backend(), 35, Dtype::fp32, Dtype::fp16, random());
  for (int64_t i = 0; i < 35; ++i) {
    shard.gradient.set(i, 0);
    shard.master.set(i, 0x1p-40);
    shard.weights.set(i, i % 2 == 0 ? 0.0 : -0.0);
  }
  UpdateJob job = shard.job(Sgd{}, 1);
  job.adopt_edits = true;
  backend().update({&job, 1}, 1);
  for (int64_t i = 0; i < 35; ++i) EXPECT_EQ(shard.master[i], i % 2 == 0 ? 0x1p-40 : 0) << i;
}

TEST_P(Kernels, LionLeavesAWeightWithoutGradientOrMomentumAlone) {
  Shard shard(backend(), 35, Dtype::fp32, Dtype::fp32, random());
  for (int64_t i = 0; i < 35; ++i) shard.gradient.set(i, i % 2 == 0 ? 0.0 : -0.0);
  const std::vector<std::byte> before = shard.master.bytes();
  const UpdateJob job = shard.job(Lion{}, 1);
  backend().update({&job, 1}, 1);
  EXPECT_EQ(shard.master.bytes(), before);
}

TEST_P(Kernels, UpdateGivesTheSameBitsHoweverAShardIsCut) {
  constexpr int64_t kNumel = 1500;
  for (const Rule& rule : reference::all_rules()) {
    const Shard whole(backend(), kNumel, Dtype::bf16, Dtype::fp16, random());
    const Shard cut(backend(), kNumel, Dtype::bf16, Dtype::fp16, random());
    for (int64_t step = 1; step <= 2; ++step) {
      std::vector<UpdateJob> jobs{whole.job(rule, step)};
      for (int64_t begin = 0; begin < kNumel; begin += jobs.back().numel) {
        jobs.push_back(cut.job(rule, step, begin));
        jobs.back().numel = std::min<int64_t>(kNumel - begin, random()() % 20);
      }
      backend().update(jobs, 1);
    }
    ASSERT_TRUE(whole.same_bits_as(cut));
  }
}

TEST_P(Kernels, UpdateOfAMixedTableGivesTheBitsOfOneThreadOnTheBestTarget) {
  const std::vector<Rule> rules = reference::all_rules();
  const auto run = [&](const Backend& on, int threads) {
    std::vector<Shard> shards;
    std::vector<UpdateJob> jobs;
    for (size_t i = 0; i < 3 * rules.size(); ++i) {
      const int64_t numel = i % 100 == 7 ? 70'001 : kLengths[i % kLengths.size()];
      shards.emplace_back(on, numel, kDtypes[i % 3], kDtypes[i / 3 % 3], random());
      jobs.push_back(shards.back().job(rules[i % rules.size()], 1));
    }
    on.update(jobs, threads);
    for (UpdateJob& job : jobs) job.step = 2;
    on.update(jobs, threads);
    return shards;
  };
  const std::vector<Shard> threaded = run(backend(), 3);
  hwy::SetSupportedTargetsForTest(0);
  const std::vector<Shard> alone = run(Backend{.name = "best"}, 1);
  for (size_t i = 0; i < alone.size(); ++i) ASSERT_TRUE(threaded[i].same_bits_as(alone[i])) << i;
}

TEST_P(Kernels, UpdateReachesEveryElementOfALargeJobOnce) {
  const Shard shard(backend(), 100'003, Dtype::fp16, Dtype::bf16, random());
  check_update(backend(), shard, shard.job(Adam{.lr = 0.1}, 1));
}

}  // namespace
}  // namespace tessera::kernels
