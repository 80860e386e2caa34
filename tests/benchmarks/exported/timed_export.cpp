// The C++ half of main.py.
//
// timed_export speed FOLDER FILE BATCH LENGTH: for each line "native" or "exported" on standard
// input, makes a step with that form of the model, and prints its seconds and its loss.
// timed_export memory FILE: trains at stage 3, and compares its peak with the whole weights.

#include <tessera/exported_model.h>

#include <chrono>
#include <iostream>
#include <map>

#include "offload/host/limits.h"
#include "tests/benchmarks/job.h"

namespace tessera::bench {
namespace {

using Logits = std::function<at::Tensor(const at::Tensor&)>;

Engine engine_for(const ModulePtr& model, const char* optimizer, int stage) {
  const Config config =
      Config::from_string("{train_micro_batch_size_per_gpu: 1, gradient_clipping: 1}")
          .set("optimizer.type", optimizer)
          .set("optimizer.params.lr", 1e-4)
          .set("optimizer.params.weight_decay", 0)
          .set("zero_optimization.stage", stage);
  return Engine::initialize(model, config,
                            {.device = at::kCPU, .log = [](LogLevel, std::string_view) {}});
}

double step(Engine& engine, const Logits& logits, int64_t batch, int64_t length) {
  const at::Tensor tokens = at::arange(batch * length).view({batch, length});
  const at::Tensor loss = engine.forward(
      [&] { return at::cross_entropy_loss(logits(tokens).flatten(0, 1), tokens.flatten()); });
  engine.backward(loss);
  engine.step();
  return loss.item<double>();
}

Logits logits_of(const std::shared_ptr<ExportedModel>& model) {
  return [model](const at::Tensor& tokens) { return model->forward({tokens})[0]; };
}

void serve(const char* folder, const char* file, int64_t batch, int64_t length) {
  const auto native = from_pretrained(folder);
  const auto exported = load_exported(file);
  std::map<std::string, std::pair<Engine, Logits>> forms;
  forms.try_emplace("native", engine_for(native, "AdamW", 0),
                    [&](const at::Tensor& tokens) { return native->forward(tokens); });
  forms.try_emplace("exported", engine_for(exported, "AdamW", 0), logits_of(exported));
  for (std::string name; std::cin >> name;) {
    auto& [engine, logits] = forms.at(name);
    const auto start = std::chrono::steady_clock::now();
    const double loss = step(engine, logits, batch, length);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::cout << seconds.count() << ' ' << loss << std::endl;
  }
}

/// SGD has no state, so a rank that ever held all the weights would show a ratio above 1.
bool stays_sharded(const char* file) {
  const World world = World::from_environment();
  Job("gpt:layers=1,width=64,heads=2", 3).train(1);  // So that LibTorch's code is resident.
  const int64_t idle = offload::resident_bytes();
  const auto model = load_exported(file);
  double whole = 0;
  for (const at::Tensor& each : model->parameters()) whole += 4 * static_cast<double>(each.numel());
  const auto peak = [&] {
    const auto own = static_cast<double>(offload::peak_resident_bytes() - idle);
    return world.all_reduce(own, ReduceOp::max) / whole;
  };
  Engine engine = engine_for(model, "SGD", 3);
  if (world.rank() == 0) std::printf("%.0fM parameters on %d ranks\n", whole / 4e6, world.size());
  const bool loads =
      report(world, "peak until the engine stands / whole weights", peak(), "<=", 0.4);
  for (int i = 0; i < 3; ++i) step(engine, logits_of(model), 1, 32);
  return report(world, "peak in three steps of SGD / whole weights", peak(), "<=", 0.95) && loads;
}

}  // namespace
}  // namespace tessera::bench

int main(int argc, char** argv) {
  if (argc == 3) return tessera::bench::stays_sharded(argv[2]) ? 0 : 1;
  if (argc != 6) return 2;
  tessera::bench::serve(argv[2], argv[3], std::stoi(argv[4]), std::stoi(argv[5]));
}
