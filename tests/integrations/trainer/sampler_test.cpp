#include <array>
#include <sstream>

#include "tests/integrations/trainer/regression.h"

namespace tessera::testing {
namespace {

using Position = DistributedSampler::Position;

std::vector<size_t> whole_epoch(DistributedSampler& sampler) {
  sampler.reset();
  std::vector<size_t> order;
  while (const auto batch = sampler.next(1000))
    order.insert(order.end(), batch->begin(), batch->end());
  return order;
}

TEST(Sampler, DealsEverySampleOnceInTheSameNumberOfBatchesOnEachRank) {
  const World world = World::from_environment();
  for (const size_t size : {1, 2, 5, 12, 13, 257}) {
    DistributedSampler sampler(size, world, {.seed = 3});
    const at::Tensor seen = torch::zeros({static_cast<int64_t>(size)});
    double batches = 0;
    while (const auto batch = sampler.next(2)) {
      const int64_t own = sampler.advance();
      EXPECT_EQ(batch->size(), own > 0 ? own : std::min<size_t>(2, size));
      for (int64_t i = 0; i < own; ++i) seen[static_cast<int64_t>(batch->at(i))] += 1;
      ++batches;
    }
    world.all_reduce(seen);
    EXPECT_TRUE(seen.eq(1).all().item<bool>()) << size;
    EXPECT_EQ(world.all_reduce(batches, ReduceOp::max), batches);
    EXPECT_EQ(sampler.position(), (Position{1, 0}));
  }
}

TEST(Sampler, ShufflesBySeedAndEpochAndFavoursNoPlace) {
  const World alone = World::single_process();
  DistributedSampler sampler(10, alone);
  const std::vector<size_t> first = whole_epoch(sampler);
  // Saved runs go on in this order.
  EXPECT_THAT(first, ElementsAre(3, 5, 2, 0, 7, 9, 6, 1, 8, 4));
  DistributedSampler other(10, alone, {.seed = 1});
  EXPECT_NE(whole_epoch(other), first);
  std::array<std::array<int, 10>, 10> counts = {};
  for (int epoch = 0; epoch < 2000; ++epoch) {
    const std::vector<size_t> order = whole_epoch(sampler);
    for (size_t place = 0; place < 10; ++place) ++counts.at(place).at(order.at(place));
  }
  // Five standard deviations.
  for (const auto& row : counts)
    EXPECT_THAT(row, ::testing::Each(AllOf(::testing::Gt(133), ::testing::Lt(267))));
  DistributedSampler plain(3, alone, {.shuffle = false});
  EXPECT_THAT(whole_epoch(plain), ElementsAre(0, 1, 2));
}

TEST(Sampler, DropsAShortEndOnRequest) {
  const size_t round = 2 * static_cast<size_t>(world_size());
  DistributedSampler sampler(3 * round - 1, World::from_environment(), {.drop_last = true});
  std::vector<int64_t> sizes;
  while (sampler.next(2)) sizes.push_back(sampler.advance());
  EXPECT_THAT(sizes, ElementsAre(2, 2));
  EXPECT_EQ(sampler.position(), (Position{1, 0}));
  EXPECT_THAT(refusal([&] { sampler.next(99); }), HasSubstr("drop_last leaves none"));
  EXPECT_THAT(refusal([&] { sampler.advance(); }), HasSubstr("once for each batch"));
}

// F37, F41
TEST(Sampler, ResumesALoaderThatHadReadAhead) {
  const Regression data(8 * world_size() + 1);
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto run = [&](bool resume, int64_t last_step) {
    const auto model = seeded<Mlp>(0);
    Engine engine = Mode{.stage = 3}.engine(model, {"train_micro_batch_size_per_gpu=2"});
    DistributedSampler sampler(*data.size(), engine.world());
    engine.register_state("sampler", sampler.state());
    if (resume) engine.load_checkpoint(folder.path());
    const auto loader =
        torch::data::make_data_loader(Regression(data).map(torch::data::transforms::Stack<>()),
                                      sampler, torch::data::DataLoaderOptions(2).workers(2));
    while (sampler.position().epoch < 2 && engine.global_steps() < last_step) {
      for (const auto& batch : *loader) {
        const Score score =
            engine.forward([&] { return Regression::weighted(*model, batch.data, batch.target); });
        engine.backward(score.loss, {.weight = sampler.advance() > 0 ? score.weight : 0});
        engine.step();
        if (engine.global_steps() == last_step) break;
      }
    }
    engine.save_checkpoint(folder.path());
    return engine.state_dict();
  };
  run(/*resume=*/false, 7);
  const auto plain = seeded<Mlp>(0);
  torch::optim::AdamW optimizer(plain->parameters(), gentle_adamw());
  train_plainly(*plain, optimizer, data, 2 * static_cast<int64_t>(world_size()), 2);
  EXPECT_TRUE(same_weights(run(/*resume=*/true, 99), *plain));
}

TEST(Sampler, GoesThroughLibTorchsArchives) {
  DistributedSampler sampler(9, World::single_process(), {.seed = 5});
  sampler.next(4);
  sampler.advance();
  std::stringstream bytes;
  torch::serialize::OutputArchive out;
  sampler.save(out);
  out.save_to(bytes);
  torch::serialize::InputArchive in;
  in.load_from(bytes);
  DistributedSampler loaded(9, World::single_process());
  loaded.load(in);
  EXPECT_EQ(loaded.position(), (Position{0, 4}));
  EXPECT_EQ(whole_epoch(loaded), whole_epoch(sampler));
}

}  // namespace
}  // namespace tessera::testing
