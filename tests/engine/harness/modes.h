#pragma once

#include <gmock/gmock.h>
#include <tessera/tessera.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/support/ranks.h"

namespace tessera::testing {

enum class Offload { none, cpu, nvme };
/// Where the model computes: the simulated accelerator runs its streams late or early.
enum class Place { cpu, late, early, gpu };

/// One way to run an engine. Units are tiny, so that small models have several.
struct Mode {
  /// With `settings` assigned on top, such as "optimizer.params.lr=0". By default it has gentle
  /// AdamW and no clipping.
  Config config(const std::vector<std::string>& settings = {}) const;
  at::Device device() const;
  /// `options` with this mode's device and, unless it has one, a log that drops everything.
  Engine engine(const ModulePtr& model, const std::vector<std::string>& settings = {},
                EngineOptions options = {}) const;
  std::string name() const;

  int stage = 0;
  Offload offload = Offload::none;  ///< Of the optimizer and, at stage 3, of the weights.
  Place place = Place::cpu;
  int accumulation = 1;
  at::ScalarType dtype = at::kFloat;
};

/// The values of each of a mode's fields to combine.
struct Modes {
  std::vector<int> stages = {0, 1, 2, 3};
  std::vector<Offload> offloads = {Offload::none};
  std::vector<Place> places = {Place::cpu};
  std::vector<int> accumulations = {1};
  std::vector<at::ScalarType> dtypes = {at::kFloat};
};

/// Runs `body` in each combination, and names it in any failure.
void for_each(const Modes& modes, const std::function<void(const Mode&)>& body);

/// Every stage, and offload where it moves bytes.
void for_each_stage_and_offload(const std::function<void(const Mode&)>& body, int accumulation = 1,
                                at::ScalarType dtype = at::kFloat);

/// Keeps what an engine logs.
struct Log {
  LogSink sink() {
    return [this](LogLevel /*level*/, std::string_view line) { text.append(line).append("\n"); };
  }
  std::string text;
};

/// The message of the `Thrown` that `action` throws. It is a failure if it throws none.
template <class Thrown = UsageError>
std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Thrown& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

using ::testing::AllOf;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

}  // namespace tessera::testing

#define SKIP_UNLESS(condition) \
  if (!(condition)) GTEST_SKIP() << "needs " #condition
