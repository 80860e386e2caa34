#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <tessera/recompute.h>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

/// Each layer computes one branch on a second stream, as LibTorch's rules have it.
struct Forked : Net {
  static constexpr int64_t kWidth = 12;

  Forked() {
    for (int i = 0; i < 8; ++i) {
      weights.push_back(register_parameter(c10::str("w", i), at::randn({kWidth, kWidth}) * 0.3));
    }
  }

  at::Tensor layer(const at::Tensor& x, const at::Tensor& a, const at::Tensor& b) {
    const auto branch = [&](const at::Tensor& weight) { return (x * x).mm(weight).tanh(); };
    if (x.is_cpu()) return branch(b) + branch(a);
    const c10::impl::VirtualGuardImpl device(x.device().type());
    const c10::Stream main = device.getStream(x.device());
    if (!side) side = device.getNewStream(x.device());
    const auto order = [](c10::Stream first, c10::Stream second) {
      c10::Event event(first.device_type());
      event.record(first);
      event.block(second);
    };
    const auto on_side = [&] {
      const c10::StreamGuard guard(*side);
      device.recordDataPtrOnStream(x.storage().data_ptr(), *side);
      return branch(b);
    };
    order(main, *side);
    at::Tensor here = side_first ? at::Tensor() : branch(a);
    const at::Tensor there = on_side();
    if (side_first) here = branch(a);
    order(*side, main);
    device.recordDataPtrOnStream(there.storage().data_ptr(), main);
    return there + here;
  }

  at::Tensor loss(const Batch& batch) override {
    at::Tensor x = batch.normal({4, kWidth});
    for (size_t i = 0; i < weights.size(); i += 2) {
      const auto run = [this, i](const at::Tensor& input) {
        return layer(input, weights[i], weights[i + 1]);
      };
      x = recomputes ? checkpoint(run, x) : run(x);
    }
    return (x - batch.normal(x.sizes(), 1)).square().mean();
  }

  std::vector<at::Tensor> weights;
  std::optional<c10::Stream> side;
  bool side_first = true;
  bool recomputes = false;
};

void expect_forked_parity(const Mode& mode, const std::vector<std::string>& settings,
                          bool recomputes = false) {
  for (const bool side_first : {true, false}) {
    SCOPED_TRACE(c10::str(c10::Join(" ", settings), side_first ? ", side first" : ""));
    const auto model = seeded<Forked>(0);
    model->side_first = side_first;
    model->recomputes = recomputes;
    Engine engine = mode.engine(model, settings);
    Reference reference(seeded<Forked>(0), mode.accumulation);
    expect_parity(engine, *model, reference, 3);
  }
}

TEST(ASecondStream, GivesThePlainWeightsAtEveryStage) {
  for_each({.places = {Place::late, Place::early}}, [](const Mode& mode) {
    // Both branches' weights in one unit, and each in its own that leaves at once.
    expect_forked_parity(mode, {"tessera.unit_size=300"});
    expect_forked_parity(mode,
                         {"tessera.unit_size=1", "zero_optimization.stage3_max_live_parameters=0"});
  });
}

TEST(ASecondStream, GivesThemWithAccumulationAndOffload) {
  const Modes modes{.stages = {1, 3},
                    .offloads = {Offload::cpu},
                    .places = {Place::late, Place::early},
                    .accumulations = {2}};
  for_each(modes, [](const Mode& mode) { expect_forked_parity(mode, {"tessera.unit_size=300"}); });
}

TEST(ASecondStream, GivesThemUnderRecomputation) {
  for_each({.stages = {0, 3}, .places = {Place::late, Place::early}}, [](const Mode& mode) {
    expect_forked_parity(mode, {"tessera.unit_size=300"}, /*recomputes=*/true);
  });
}

}  // namespace
}  // namespace tessera::testing
