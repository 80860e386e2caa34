#include "tests/benchmarks/peers/serve.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

#include "offload/host/limits.h"

namespace tessera::peers {
namespace {

using nlohmann::json;

constexpr int kWarmUpSteps = 2;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

json to_json(const Step& step) {
  return {{"marks", step.marks},
          {"faults", step.faults},
          {"loss", step.loss ? json(*step.loss) : json()},
          {"norm", step.norm ? json(*step.norm) : json()},
          {"device_peak", step.device_peak}};
}

}  // namespace

Step time_phases(const Phase& forward, const Phase& backward, const Phase& update) {
  Step step;
  const int64_t faults = page_faults();
  step.marks[0] = now();
  size_t mark = 0;
  for (const Phase* phase : {&forward, &backward, &update}) {
    (*phase)();
    step.marks[++mark] = now();
  }
  step.faults = page_faults() - faults;
  return step;
}

void serve(const std::function<TakeStep()>& set_up) {
  int count = 0;
  int64_t micro_batch = 0;
  const auto next_order = [&](const json& answer) {
    std::cout << answer << std::endl;
    return static_cast<bool>(std::cin >> count >> micro_batch);
  };
  json steps = json::array();
  if (!next_order(steps)) return;
  const TakeStep take_step = set_up();
  malloc_trim(0);
  while (next_order(steps)) {
    steps.clear();
    for (int i = 0; i < count; ++i) steps.push_back(to_json(take_step(micro_batch)));
  }
}

void print_steps(const TakeStep& take_step, int count, int64_t micro_batch) {
  std::array<std::vector<double>, 5> columns;
  std::printf("%6s%10s%10s%10s%10s%10s%10s\n", "step", "total ms", "forward", "backward", "update",
              "faults", "loss");
  for (int i = 0; i < count; ++i) {
    const Step step = take_step(micro_batch);
    const auto span = [&](int from, int to) { return 1e3 * (step.marks[to] - step.marks[from]); };
    const std::array row = {span(0, 3), span(0, 1), span(1, 2), span(2, 3),
                            static_cast<double>(step.faults)};
    std::printf("%6d", i + 1);
    for (size_t column = 0; column < row.size(); ++column) {
      std::printf("%10.1f", row[column]);
      if (i >= kWarmUpSteps || count <= kWarmUpSteps) columns[column].push_back(row[column]);
    }
    std::printf("%10.5f\n", step.loss.value_or(0));
    std::fflush(stdout);
  }
  std::printf("median");
  for (std::vector<double>& column : columns) {
    std::sort(column.begin(), column.end());
    std::printf("%10.1f", column[column.size() / 2]);
  }
  std::printf("\npeak memory, construction included: %.0f MiB\n",
              static_cast<double>(offload::peak_resident_bytes()) / (1 << 20));
}

}  // namespace tessera::peers
