// Parity with plain LibTorch, on models that are large enough to expose races.

#include <stdexcept>

#include "tests/multi_gpu/large_nets.h"
#include "tests/multi_gpu/oracle.h"

namespace tessera::testing {
namespace {

using Layouts = std::vector<Mode>;

const Layouts kEveryLayout = {{0}, {1}, {2}, {3}, {2, Offload::cpu}, {3, Offload::cpu}};
const Layouts kFewLayouts = {{1}, {2, Offload::cpu}, {3, Offload::cpu}};

struct Comparison {
  MakeNet make;
  Layouts layouts = kFewLayouts;
  at::ScalarType dtype = at::kFloat;
  int accumulation = 1;
  std::vector<std::string> settings = {};
  MakeNet make_plain = {};  ///< If LibTorch's net is another.
  std::function<void(Engine&, const Mode&)> afterwards = {};

  void run() const {
    const auto mode_of = [&](const Mode& layout) {
      return Mode{layout.stage, layout.offload, place(), accumulation, dtype};
    };
    const Oracle oracle(make_plain ? make_plain : make, mode_of({}));
    for (const Mode& layout : layouts) {
      const Mode mode = mode_of(layout);
      SCOPED_TRACE(mode.name());
      const auto compare = [&] {
        Engine engine = oracle.expect_parity(make, mode, settings);
        if (afterwards) afterwards(engine, mode);
      };
      EXPECT_NO_THROW(compare());
    }
  }
};

MakeNet language_net(const Config& config, const PretrainedOptions& options = {.dropout = false}) {
  return [=] { return std::make_shared<LanguageNet>(config, options); };
}

TEST_F(Gpu, AGptMatchesInFp32) {
  Comparison{.make = language_net(gpt_config()), .layouts = kEveryLayout, .accumulation = 2}.run();
}

TEST_F(Gpu, AGptMatchesInBf16) {
  Comparison{.make = language_net(gpt_config()),
             .layouts = kEveryLayout,
             .dtype = at::kBFloat16,
             .settings = {"tessera.overlap_update=true"}}
      .run();
}

TEST_F(Gpu, AGptMatchesOnNvme) {
  Comparison{
      .make = language_net(gpt_config()), .layouts = {{3, Offload::nvme}}, .dtype = at::kBFloat16}
      .run();
}

TEST_F(Gpu, AGptMatchesInFp16AndSkipsAnOverflow) {
  const auto overflow = [](Engine& engine, const Mode& mode) {
    const StateDict before = engine.state_dict();
    auto& net = dynamic_cast<Net&>(*engine.module());
    const double factor = rank() == world_size() - 1 ? 1e20 : 1;
    engine.backward(engine.forward([&] { return net.loss(next_batch(engine)) * factor; }));
    const bool skipped = engine.step() == StepResult::skipped;
    const bool kept = identical(engine.state_dict(), before);
    expect_to_hold({row_of(mode), "Overflows let through", skipped && kept ? 0.0 : 1.0, 0});
  };
  Comparison{.make = language_net(gpt_config()), .dtype = at::kHalf, .afterwards = overflow}.run();
}

TEST_F(Gpu, AGptMatchesWhenItRecomputes) {
  // One process draws the ranks' dropout masks only if there is one rank.
  const bool dropout = world_size() == 1;
  const CheckpointOptions recompute{.inputs_on_host = true};
  Comparison{.make = language_net(gpt_config(), {.recompute = recompute, .dropout = dropout}),
             .make_plain = language_net(gpt_config(), {.dropout = dropout})}
      .run();
}

TEST_F(Gpu, ALlamaMatchesInBf16) {
  Comparison{.make = language_net(llama_config()), .dtype = at::kBFloat16, .accumulation = 2}.run();
}

TEST_F(Gpu, AModelWithTwoStreamsMatches) {
  // A layer is one unit, whose gradients come from both streams.
  const int64_t width = TwoStreamNet::layer_width();
  Comparison{.make = [] { return std::make_shared<TwoStreamNet>(); },
             .layouts = kEveryLayout,
             .settings = {c10::str("tessera.unit_size=", 2 * width * width)}}
      .run();
}

struct ThrowingWarnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { throw std::runtime_error(warning.msg()); }
};

TEST_F(Gpu, AnLstmMatchesWithoutWarnings) {
  ThrowingWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  Comparison{.make = [] { return std::make_shared<LstmNet>(); },
             .layouts = {{0}, {2, Offload::cpu}, {3}, {3, Offload::cpu}}}
      .run();
}

}  // namespace
}  // namespace tessera::testing
