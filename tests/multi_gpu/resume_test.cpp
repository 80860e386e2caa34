// With deterministic algorithms, a resumed run has the bits of one that never stopped.

#include <c10/util/ScopeExit.h>

#include "tests/multi_gpu/large_nets.h"
#include "tests/multi_gpu/oracle.h"

namespace tessera::testing {
namespace {

double count_differences(const StateDict& actual, const StateDict& expected) {
  int64_t count = 0;
  for (const auto& item : expected) count += actual[item.key()].ne(*item).sum().item<int64_t>();
  return static_cast<double>(count);
}

/// With dropout, so that the device's generator must be resumed too.
void expect_exact_resume(const std::string& name, const Config& config, const Mode& mode) {
  const std::string row = name + ", " + row_of(mode);
  const auto folder = TemporaryFolder::shared();
  const auto first = seeded<LanguageNet>(0, config, PretrainedOptions{});
  Engine unbroken = large_engine(mode, first);
  train(unbroken, *first, 2);
  unbroken.save_checkpoint(folder.path());
  train(unbroken, *first, 2);
  const StateDict expected = unbroken.state_dict();

  const auto second = seeded<LanguageNet>(1, config, PretrainedOptions{});
  Engine resumed = large_engine(mode, second);
  resumed.load_checkpoint(folder.path());
  const double moved = count_differences(resumed.state_dict(), expected);
  train(resumed, *second, 2);
  expect_to_hold(
      {row, "Weights that differ", count_differences(resumed.state_dict(), expected), 0});
  expect_to_hold({row, "Weights that moved after the save", moved, {}, 1});
}

TEST_F(Gpu, AResumedRunIsBitIdentical) {
  at::globalContext().setDeterministicAlgorithms(true, false);
  const auto restore =
      c10::make_scope_exit([] { at::globalContext().setDeterministicAlgorithms(false, false); });
  expect_exact_resume("Llama", llama_config().set("attention_dropout", 0.1),
                      {2, Offload::none, place(), 1, at::kBFloat16});
  expect_exact_resume("GPT", gpt_config(), {3, Offload::cpu, place(), 1, at::kBFloat16});
}

}  // namespace
}  // namespace tessera::testing
