#include "integrations/trainer/determinism.h"

#include <ATen/Context.h>

#include <mutex>

namespace tessera::trainer {
namespace {

/// cuBLAS needs nothing here, since LibTorch gives each handle and stream a workspace of its own.
struct KernelChoice {
  static KernelChoice present() {
    const at::Context& context = at::globalContext();
    return {.algorithms = context.deterministicAlgorithms(),
            .warn_only = context.deterministicAlgorithmsWarnOnly(),
            .cudnn = context.deterministicCuDNN(),
            .cudnn_benchmark = context.benchmarkCuDNN(),
            .mkldnn = context.deterministicMkldnn(),
            .fill_new_memory = context.deterministicFillUninitializedMemory()};
  }

  void apply() const {
    at::Context& context = at::globalContext();
    context.setDeterministicAlgorithms(algorithms, warn_only);
    context.setDeterministicCuDNN(cudnn);
    context.setBenchmarkCuDNN(cudnn_benchmark);
    context.setDeterministicMkldnn(mkldnn);
    context.setDeterministicFillUninitializedMemory(fill_new_memory);
  }

  bool algorithms = true;
  /// With it, fused attention would only warn, and keep its usual backward.
  bool warn_only = false;
  bool cudnn = true;
  /// It chooses by timings, which differ from run to run.
  bool cudnn_benchmark = false;
  bool mkldnn = true;
  /// It would write to every buffer that the engine allocates, and helps only faulty programs.
  bool fill_new_memory = false;
};

std::mutex choice_mutex;
int choice_holders = 0;
KernelChoice programs_choice;

}  // namespace

Determinism::Determinism() {
  const std::lock_guard lock(choice_mutex);
  if (choice_holders++ > 0) return;
  programs_choice = KernelChoice::present();
  KernelChoice().apply();
}

Determinism::~Determinism() {
  const std::lock_guard lock(choice_mutex);
  if (--choice_holders == 0) programs_choice.apply();
}

}  // namespace tessera::trainer
