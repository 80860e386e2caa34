// How the time of initialize, a save and a load grows with the number of tensors.

#include <algorithm>
#include <ctime>
#include <functional>
#include <map>

#include "integrations/scratch_folder.h"
#include "tests/benchmarks/job.h"

namespace tessera::bench {
namespace {

/// Seconds of CPU time, by what took them.
using Times = std::map<std::string, double>;

/// Keeps the least time under that name.
void time_into(Times& times, const std::string& name, const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  double& least = times.try_emplace(name, seconds).first->second;
  least = std::min(least, seconds);
}

ModulePtr many_tensors(int64_t count, bool of_one_storage = false) {
  const auto model = std::make_shared<torch::nn::Module>();
  const at::Tensor all = at::ones({count, 2, 2});
  for (int64_t i = 0; i < count; ++i) {
    model->register_parameter(c10::str("p", i), of_one_storage ? all[i].detach() : all[i].clone());
  }
  return model;
}

Engine start(const ModulePtr& model, const char* optimizer, EngineOptions options = {}) {
  options.device = at::kCPU;
  options.log = [](LogLevel, std::string_view) {};
  return Engine::initialize(model,
                            Config::from_string("{train_micro_batch_size_per_gpu: 1}")
                                .set("zero_optimization.stage", 2)
                                .set("optimizer.type", optimizer),
                            options);
}

void measure(int64_t count, Times& times) {
  const ModulePtr slices = many_tensors(count, /*of_one_storage=*/true);
  time_into(times, "initialize, slices of one storage", [&] { start(slices, "AdamW"); });

  const ModulePtr grouped = many_tensors(count);
  EngineOptions options{.optimizer = std::make_shared<torch::optim::AdamW>(grouped->parameters())};
  for (int64_t i = 0; i < count; ++i) {
    options.parameter_groups.push_back({.match = {c10::str("p", i)}});
  }
  time_into(times, "initialize, a group for each", [&] { start(grouped, "AdamW", options); });

  const ModulePtr model = many_tensors(count);
  Engine engine = start(model, "Lamb");
  engine.backward(at::stack(model->parameters()).square().sum());
  engine.step();
  const ScratchFolder folder("tessera-tensors");
  time_into(times, "LAMB's save", [&] { engine.save_checkpoint(folder.path()); });
  time_into(times, "LAMB's load", [&] { engine.load_checkpoint(folder.path()); });
}

}  // namespace
}  // namespace tessera::bench

int main() {
  using namespace tessera::bench;
  at::set_num_threads(1);
  Times few;
  Times many;
  for (int round = 0; round < 2; ++round) {
    measure(2'000, few);
    measure(20'000, many);
  }
  std::printf("The time with 20,000 tensors over that with 2,000:\n");
  bool holds = true;
  for (const auto& [name, seconds] : many) {
    // Growth in proportion gives 10, and the larger model fits the caches less well.
    holds &= report(tessera::World::from_environment(),
                    c10::str(name, " (", seconds, " s)").c_str(), seconds / few[name], "<=", 17);
  }
  return holds ? 0 : 1;
}
