#include "tests/engine/harness/parity.h"

namespace tessera::testing {

// In 16 bits, a master that differs in its last bit may round to another weight, and the runs then
// drift apart by rounding noise. Adam moves a weight by up to its rate of 1e-3 per update whatever
// the gradient's size, so this allows one update's worth of the twenty for bf16, and a quarter of
// one for fp16, which has three more bits.
double tolerance_of(at::ScalarType dtype) {
  if (dtype == at::kDouble) return 1e-12;
  if (dtype == at::kFloat) return 1e-5;
  return dtype == at::kBFloat16 ? 1e-3 : 2.5e-4;
}

void expect_parity_in(const Mode& mode, const std::vector<std::string>& settings,
                      const EngineOptions& options) {
  // Every rank but the first starts from other weights.
  const auto model = seeded<Oddities>(rank());
  std::vector<std::string> all{"gradient_clipping=2"};
  all.insert(all.end(), settings.begin(), settings.end());
  Engine engine = mode.engine(model, all, options);
  Reference reference(seeded<Oddities>(0), mode.accumulation);
  reference.clipping = 2;
  if (mode.dtype != at::kFloat) {
    reference.compute_with(seeded<Oddities>(0), mode.dtype, engine.loss_scale());
  }
  expect_parity(engine, *model, reference, 20, tolerance_of(mode.dtype));
  EXPECT_EQ(engine.skipped_steps(), 0);
}

}  // namespace tessera::testing
