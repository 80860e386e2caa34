#include "engine/optim/serialized_state.h"

#include <typeinfo>

#include "engine/optim/lamb.h"
#include "engine/optim/muon.h"
#include "tessera/error.h"

// An archive finds a key by trying each in turn, so one with an entry for each parameter takes
// quadratic time. LAMB's and Muon's entries therefore go through archives of their own.
namespace tessera::optim {
namespace {

checkpoints::Json tree_of(const OptimizerParamState& entry, SerializedState& contents) {
  torch::serialize::OutputArchive archive;
  try {
    entry.serialize(archive);
  } catch (const c10::Error&) {
    throw UsageError("the optimizer's state cannot be read; override serialize in " +
                     c10::demangle(typeid(entry).name()));
  }
  return checkpoints::to_tree(archive, [&](const at::Tensor& each) { return contents.add(each); });
}

std::string key_at(const void* address) {
  return std::to_string(reinterpret_cast<size_t>(address));
}

}  // namespace

SerializedState::SerializedState(const Optimizer& optimizer) {
  if (keeps_moments(optimizer)) {
    tree["param_groups"] = nullptr;
    checkpoints::Json& entries = tree["state"]["archive"] = checkpoints::Json::object();
    for (const auto& [key, entry] : optimizer.state()) {
      if (entry) entries[key_at(key)]["archive"] = tree_of(*entry, *this);
    }
    return;
  }
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  tree = checkpoints::to_tree(archive, [this](const at::Tensor& each) { return add(each); });
}

SerializedState::SerializedState(const OptimizerParamState& entry) { tree = tree_of(entry, *this); }

bool SerializedState::has_usual_layout() const {
  return tree.contains("param_groups") && tree.contains("state") &&
         tree["state"].contains("archive");
}

checkpoints::Json SerializedState::add(const at::Tensor& tensor) {
  tensors.push_back(tensor);
  return tensors.size() - 1;
}

const at::Tensor& SerializedState::tensor_of(const checkpoints::Json& stand_in) const {
  return tensors.at(stand_in.get<size_t>());
}

void SerializedState::load_into(OptimizerParamState& entry) const {
  torch::serialize::InputArchive archive;
  checkpoints::from_tree(
      tree, [this](const checkpoints::Json& stand_in) { return tensor_of(stand_in); }, archive);
  entry.serialize(archive);
}

checkpoints::Json fields_of(const OptimizerOptions& options) {
  torch::serialize::OutputArchive archive;
  try {
    options.serialize(archive);
    return checkpoints::to_tree(
        archive, [](const at::Tensor& /*tensor*/) -> checkpoints::Json { TORCH_CHECK(false); });
  } catch (const c10::Error&) {
    return {};  // LibTorch's base class throws.
  }
}

std::string key_of(const at::Tensor& parameter) { return key_at(parameter.unsafeGetTensorImpl()); }

bool keeps_moments(const Optimizer& optimizer) {
  return typeid(optimizer) == typeid(Lamb) || typeid(optimizer) == typeid(Muon);
}

void load_state(Optimizer& optimizer, const checkpoints::Json& tree,
                const checkpoints::GetTensor& get) {
  optimizer.state().clear();
  torch::serialize::InputArchive archive;
  if (keeps_moments(optimizer)) {
    for (const auto& [key, entry] : checkpoints::members_of(tree.at("state").at("archive"))) {
      checkpoints::from_tree(entry.at("archive"), get, archive);
      auto& moments = optimizer.state()[reinterpret_cast<void*>(std::stoull(key))];
      moments = std::make_unique<Moments>();
      moments->serialize(archive);
    }
    return;
  }
  // Loading resets whatever an options class does not serialise, and may bring an older rate.
  const std::vector<CommonOptions> options = common_options(optimizer);
  checkpoints::from_tree(tree, get, archive);
  optimizer.load(archive);
  set_common_options(optimizer, options);
}

}  // namespace tessera::optim
