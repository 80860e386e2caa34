#include "engine/deferred/deferred_storage.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

#include "engine/deferred/recipes.h"
#include "engine/deferred/sourced.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::deferred {
namespace {

constexpr size_t kBytesPerStep = 1024;  // About what a recorded operator takes.
constexpr size_t kMaxReads = 32;

}  // namespace

DeferredStorage::DeferredStorage(Recipe recipe)
    : StorageImpl(use_byte_size_t(), static_cast<int64_t>(recipe.nbytes),
                  c10::DataPtr(nullptr, at::kCPU), c10::GetCPUAllocator(), /*resizable=*/true),
      recipe_(std::move(recipe)) {
  zero::vacate(*this,
               "This tensor comes from tessera::build_deferred and has no values yet. Pass its "
               "model to Engine::initialize first, or use it inside build_deferred, through "
               "operators. To fill a large table through a pointer there, fill a std::vector and "
               "pass that to torch::tensor. For a loaded model that works without an engine, "
               "set PretrainedOptions::deferred or ExportedOptions::deferred to false.");
}

DeferredStorage* DeferredStorage::of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? of(tensor.storage()) : nullptr;
}

DeferredStorage* DeferredStorage::of(const c10::Storage& any) {
  auto* storage = dynamic_cast<DeferredStorage*>(any.unsafeGetStorageImpl());
  return storage != nullptr && !storage->is_materialised() ? storage : nullptr;
}

void DeferredStorage::rewrite(Recipe recipe) {
  cost_bytes_ += kBytesPerStep;
  recipe_ = std::move(recipe);
}

c10::Storage DeferredStorage::read() {
  cost_bytes_ += nbytes() / kMaxReads;
  return evaluate(recipe());
}

void DeferredStorage::materialise() {
  zero::occupy(*this, evaluate(recipe()).set_data_ptr({nullptr, at::kCPU}));
  recipe_.reset();
}

void DeferredStorage::release_resources() {
  recipe_.reset();
  StorageImpl::release_resources();
}

at::Tensor sourced(const at::Tensor& layout, std::function<at::Tensor()> read) {
  const View view{.dtype = layout.scalar_type(),
                  .sizes = layout.sizes().vec(),
                  .strides = layout.strides().vec()};
  return view.on(c10::Storage(c10::make_intrusive<DeferredStorage>(
      Recipe{.nbytes = view.nbytes(),
             .source = std::make_shared<const std::function<at::Tensor()>>(std::move(read))})));
}

bool is_deferred(const at::Tensor& parameter) { return DeferredStorage::of(parameter) != nullptr; }

at::Tensor replay(const at::Tensor& parameter) {
  const DeferredStorage* storage = DeferredStorage::of(parameter);
  if (storage == nullptr) throw UsageError("replay: the tensor is not deferred; read it directly.");
  const zero::PauseInterception pause;
  const at::Tensor values = View::of(parameter).on(evaluate(storage->recipe()));
  return values.nbytes() == storage->nbytes() ? values : values.clone();
}

}  // namespace tessera::deferred
