#include "integrations/command/train/same_run.h"

#include <ATen/ops/empty.h>

#include <iostream>

#include "engine/checkpoint/format.h"
#include "engine/files/tensors.h"
#include "integrations/models/folder.h"
#include "integrations/trainer/run_folder.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

/// Of their values, however the files divide and store them.
std::string checksum_of_weights(const models::ModelFolder& folder) {
  constexpr int64_t kChunkNumel = 1 << 20;
  std::string sums;
  for (const auto& [own_name, name] : folder.stored_names) {
    const files::TensorInfo& info = *folder.weights->find(name);
    const int64_t numel = c10::multiply_integers(info.shape);
    for (int64_t first = 0; first < numel; first += kChunkNumel) {
      const at::Tensor chunk =
          at::empty({std::min(kChunkNumel, numel - first)}, files::dtype_named(info.dtype).value());
      folder.weights->read(name, first * chunk.element_size(), files::bytes_of(chunk));
      sums += checkpoints::checksum(files::bytes_of(chunk.to(at::kFloat)));
    }
  }
  return "xxh3:" + checkpoints::checksum(std::as_bytes(std::span(sums)));
}

}  // namespace

SameRunCheck::SameRunCheck(const Request& request, const Plan& plan, int rank) {
  state_.set("heads", plan.gpt ? plan.gpt->heads : 0).set("data_bytes", plan.data.size());
  state_.set("owns_model", plan.owns_model);
  if (!writes_adapter(request)) return;
  state_.set("lora", plan.lora);
  if (rank == 0)
    state_.set("base_weights",
               checksum_of_weights(models::ModelFolder(request.model, request.base_model)));
}

void SameRunCheck::on_train_begin(Trainer& trainer) {
  if (!trainer.resumed()) return;
  const Config& saved = trainer.resumed()->client_state;
  trainer::require_saved(saved, "heads", state_.get<int64_t>("heads"));
  // Checkpoints from before the Trainer, which checks the seed, have it here.
  trainer::require_saved(saved, "seed", trainer.arguments().seed);
  if (trainer.engine().rank() != 0) return;
  if (saved.get("base_weights", "") != state_.get("base_weights", "")) {
    throw UsageError(
        "the saved run trained its adapter on other base weights; resume with the same --model");
  }
  if (const auto size = state_.get<int64_t>("data_bytes"); saved.get("data_bytes", size) != size) {
    std::cerr << "tessera: notice: the saved run learned from data of another size\n";
  }
}

}  // namespace tessera::training
