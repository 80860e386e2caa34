#include "engine/recompute/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

// LibTorch's own stack of saved-tensor hooks holds Python objects. From C++, the one way in is that
// each saved tensor asks the default autograd engine for hooks. So a thread inside a scope is shown
// a front for that engine, and all other code still gets the engine that it had.
namespace tessera {
namespace {

namespace autograd = torch::autograd;

thread_local const Pack* current_pack = nullptr;
std::atomic<autograd::Engine*> real_engine = nullptr;

class PackedTensor : public autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    unpack_ = (*current_pack)(tensor.tensor_data());
  }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  Unpack unpack_;
};

class EngineFront : public autograd::Engine {
 public:
  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return std::make_unique<PackedTensor>();
  }

  // Which thread runs a node depends on where backward starts, so hooks would see an arbitrary
  // part of what it saves.
  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    const SavedTensorHooks none(nullptr);
    return real_engine.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                       outputs);
  }

  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real_engine.load()->make_anomaly_metadata();
  }
};

autograd::Engine& engine_of_this_thread() {
  static auto* const front = new EngineFront();  // Never destroyed: threads may outlive statics.
  return current_pack != nullptr ? *front : *real_engine.load();
}

// Checked for every scope, because importing torch in an embedded Python replaces the engine.
void install_engine_front() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  autograd::Engine& engine = autograd::Engine::get_default_engine();
  if (dynamic_cast<EngineFront*>(&engine) != nullptr) return;
  real_engine = &engine;
  autograd::set_default_engine_stub(&engine_of_this_thread);
}

}  // namespace

SavedTensorHooks::SavedTensorHooks(Pack pack)
    : pack_(std::move(pack)), outer_(std::exchange(current_pack, pack_ ? &pack_ : nullptr)) {
  if (pack_) install_engine_front();
}

SavedTensorHooks::~SavedTensorHooks() { current_pack = outer_; }

}  // namespace tessera
