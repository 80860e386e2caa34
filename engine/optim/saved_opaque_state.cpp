#include "engine/optim/saved_opaque_state.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "engine/files/tensors.h"
#include "engine/optim/moments.h"
#include "engine/optim/serialized_state.h"
#include "tessera/error.h"

namespace tessera::optim {

using checkpoints::checksum;
using checkpoints::elements_of;
using checkpoints::for_each_tensor;
using checkpoints::from_tree;
using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::members_of;
using checkpoints::rank_prefix;
using checkpoints::Reader;
using checkpoints::SavePlan;
using checkpoints::Stored;

namespace {

/// Verifies the tensors of `tree`, and builds its archive without their values.
void rehearse(const Reader& reader, const Json& tree, torch::serialize::InputArchive& archive) {
  const auto verified = [&](const Json& stand_in) {
    const Stored& stored = reader.at(stand_in.at("name"));
    stored.verify({0, stored.shape.numel()});
    TORCH_CHECK(stand_in.at("host").is_boolean(), "\"host\" is no boolean");
    return at::empty({}).expand(stored.shape.sizes);
  };
  from_tree(tree, verified, archive);
}

/// The same for a parameter's entry. What a user's optimizer needs, only its `load` can tell.
void rehearse_entry(const Reader& reader, const Json& entry, const Optimizer& optimizer,
                    const zero::Parameter& parameter) {
  torch::serialize::InputArchive archive;
  rehearse(reader, entry, archive);
  if (!keeps_moments(optimizer)) return;
  Moments moments;
  moments.serialize(archive);
  const auto fits = [&](const at::Tensor& each) {
    return each.defined() && each.sizes() == at::IntArrayRef(parameter.sizes);
  };
  TORCH_CHECK(moments.step() >= 0 && fits(moments.exp_avg()) &&
                  (!moments.exp_avg_sq().defined() || fits(moments.exp_avg_sq())),
              "the moments of ", parameter.name, " do not fit it");
}

/// What each rank saved, or rank 0 alone if it ran the optimizer whole.
std::vector<const Json*> saved_shares(const Reader& reader,
                                      const EngineOptimizer& engine_optimizer) {
  std::vector<const Json*> shares;
  for (const Json& each : elements_of(reader.manifest().at("ranks"))) {
    shares.push_back(&each.at("optimizers").at(engine_optimizer.name()));
    if (shares.front()->value("whole", false)) break;
  }
  return shares;
}

/// Whether each rank takes back just what it saved. It must, where the ranks' extras differ.
bool keeps_shares(LoadPlan& plan, Optimizers& optimizers, const std::vector<const Json*>& saved,
                  EngineOptimizer& engine_optimizer) {
  const bool same_ranks =
      std::ssize(saved) == optimizers.shards().ranks().size() && saved.size() > 1;
  const bool per_tensor = engine_optimizer.opaque()->per_tensor();
  const auto like_first = [&](const Json* each) {
    return each->at("digest") == saved[0]->at("digest");
  };
  if (std::ranges::all_of(saved, like_first)) return same_ranks && per_tensor;
  const std::string cause = c10::str(title(engine_optimizer.name()), " saved for each of ",
                                     saved.size(), " ranks outside its state()");
  if (!same_ranks) {
    plan.refuse("has state that " + cause + ", which cannot be shared out anew",
                "load it on as many ranks, or set load_optimizer_states to false");
  }
  if (!per_tensor) {
    plan.log_later(LogLevel::warning,
                   "what " + cause + " cannot be joined, so its tensors stay spread over " +
                       "the ranks; if it treats each on its own, declare that, and " +
                       "otherwise set load_optimizer_states to false");
  }
  return true;
}

constexpr const char* kAsFp64 = "as fp64";

/// Marks the tensors to cast, if just one of the two runs has the parameter in fp64.
void follow_precision(const Reader& reader, Json& entry, const zero::Parameter& parameter) {
  const checkpoints::Stored* weights = reader.find(checkpoints::kWeights + parameter.name);
  if (weights == nullptr) return;
  const at::ScalarType saved = offload::full_precision(weights->dtype);
  if (saved == parameter.unit->full_precision()) return;
  for_each_tensor(entry, [&](Json& stand_in) {
    if (reader.at(stand_in["name"]).dtype == saved) stand_in[kAsFp64] = saved != at::kDouble;
  });
}

}  // namespace

void save_opaque(SavePlan& plan, Optimizers& optimizers, EngineOptimizer& engine_optimizer) {
  const Optimizer& optimizer = *engine_optimizer.object();
  const int rank = optimizers.shards().ranks().rank();
  if (!engine_optimizer.opaque()->runs_here()) return;
  SerializedState contents;
  engine_optimizer.opaque_state().run([&] { contents = SerializedState(optimizer); });
  if (contents.tree.empty()) {
    const std::string remedy =
        "; override save and load in " + c10::demangle(typeid(optimizer).name());
    if (!optimizer.state().empty()) {
      throw UsageError(title(engine_optimizer.name()) + " holds state and saves none" + remedy);
    }
    optimizers.log()(LogLevel::notice, title(engine_optimizer.name()) +
                                           " saves nothing; if it has state" + remedy.substr(1));
  }
  const bool steps_on_cpu = opaque_device(optimizers.shards().plan()).is_cpu();
  std::string digest;
  const auto store = [&](Json& tree, bool digests) {
    for_each_tensor(tree, [&](Json& stand_in) {
      const at::Tensor& tensor = contents.tensor_of(stand_in);
      const std::string name = c10::str(rank_prefix(rank), "optimizer/", plan.entries.size());
      plan.add_whole(name, tensor);
      // An optimizer on an accelerator may keep its counts on the host. On the CPU, only the
      // dtype tells a count from what belongs beside the parameter.
      const bool counts = !steps_on_cpu || !tensor.is_floating_point();
      stand_in = {{"name", name}, {"host", tensor.is_cpu() && tensor.dim() == 0 && counts}};
      if (digests) digest += checksum(files::bytes_of(tensor.detach().cpu().contiguous()));
    });
  };
  Json own = {{"parameters", Json::object()}, {"steps", Json::array()}};
  if (!engine_optimizer.opaque()->spreads()) own["whole"] = true;
  for (const auto& [index, stepping_rank] : engine_optimizer.opaque()->ranks()) {
    const zero::Parameter& parameter = optimizers.shards().parameters()[index];
    if (stepping_rank != rank) continue;
    own["steps"].push_back(parameter.name);
    if (!contents.has_usual_layout()) continue;
    Json& entries = contents.tree["state"]["archive"];
    if (!entries.contains(key_of(parameter.tensor))) continue;
    store(own["parameters"][parameter.name] = entries[key_of(parameter.tensor)].at("archive"),
          false);
  }
  if (contents.has_usual_layout()) {
    for (const char* key : {"state", "param_groups", "pytorch_version"}) contents.tree.erase(key);
  }
  // The indices of tensors differ between ranks, so they are no part of the digest.
  Json outline = contents.tree;
  for_each_tensor(outline, [](Json& stand_in) { stand_in = 0; });
  digest = outline.dump();
  store(own["extras"] = contents.tree, true);
  own["digest"] = checksum(std::as_bytes(std::span(digest)));

  plan.own["optimizers"][engine_optimizer.name()] = std::move(own);
}

std::vector<size_t> plan_opaque(LoadPlan& plan, Optimizers& optimizers, const Reader& reader,
                                EngineOptimizer& engine_optimizer) {
  const std::vector<const Json*> saved = saved_shares(reader, engine_optimizer);
  const bool as_saved = keeps_shares(plan, optimizers, saved, engine_optimizer);
  std::map<size_t, int> ranks;
  std::map<size_t, Json> entries;
  // A parameter that is new to the run keeps the state that the constructor built for it.
  std::vector<bool> is_new;
  for (const zero::Parameter& each : optimizers.shards().parameters())
    is_new.push_back(!each.updated);
  for (size_t rank = 0; rank < saved.size(); ++rank) {
    for (const Json& name : elements_of(saved[rank]->at("steps"))) {
      const std::optional<size_t> index = optimizers.model().look_up(name);
      if (!index) continue;
      is_new[*index] = false;
      if (as_saved) ranks[*index] = static_cast<int>(rank);
    }
    for (const auto& [name, entry] : members_of(saved[rank]->at("parameters"))) {
      if (const auto index = optimizers.model().look_up(name)) entries[*index] = entry;
    }
  }
  // A copy, since the engine must not change yet.
  auto stepper = std::make_shared<OpaqueStepper>(*engine_optimizer.opaque());
  if (as_saved) {
    stepper->assign(ranks);
  } else if (!stepper->per_tensor()) {
    stepper->gather();
  }
  std::vector<size_t> with_state;
  with_state.reserve(entries.size());
  for (const auto& entry : entries) with_state.push_back(entry.first);
  stepper->place(with_state);
  std::erase_if(entries, [&](const auto& entry) {
    return stepper->rank_of(entry.first) != optimizers.shards().ranks().rank();
  });

  const Json extras = saved[as_saved ? optimizers.shards().ranks().rank() : 0]->at("extras");
  torch::serialize::InputArchive rehearsed;
  if (stepper->runs_here()) rehearse(reader, extras, rehearsed);
  for (auto& [index, entry] : entries) {
    const zero::Parameter& parameter = optimizers.shards().parameters()[index];
    rehearse_entry(reader, entry, *engine_optimizer.object(), parameter);
    follow_precision(reader, entry, parameter);
    if (!parameter.sizes.empty()) continue;
    // An older checkpoint may mark all of a scalar's state as the host's, its moments too.
    bool all_on_host = true;
    for_each_tensor(entry, [&](Json& stand_in) { all_on_host &= stand_in["host"] == true; });
    if (!all_on_host) continue;
    for_each_tensor(entry, [&](Json& stand_in) {
      if (c10::isFloatingType(reader.at(stand_in["name"]).dtype)) stand_in["host"] = false;
    });
  }

  const auto load = [=, &optimizers, &engine_optimizer, &reader] {
    Optimizer& optimizer = *engine_optimizer.object();
    for (const zero::Parameter& each : optimizers.shards().parameters()) {
      if (is_new[each.index]) continue;
      engine_optimizer.opaque_state().set_held(each.index,
                                               std::ranges::binary_search(with_state, each.index));
      if (!stepper->runs_here()) optimizer.state().erase(each.tensor.unsafeGetTensorImpl());
    }
    if (!stepper->runs_here()) return;
    // The groups come from the optimizer as it is now, whose keys are today's.
    const SerializedState present(optimizer);
    Json tree = present.has_usual_layout() ? present.tree : Json::object();
    tree.update(extras);
    if (present.has_usual_layout()) {
      Json& state = tree["state"]["archive"];
      for (const zero::Parameter& each : optimizers.shards().parameters()) {
        if (!is_new[each.index]) state.erase(key_of(each.tensor));
      }
      for (const auto& [index, entry] : entries) {
        state[key_of(optimizers.shards().parameters()[index].tensor)] = {{"archive", entry}};
      }
    }
    load_state(optimizer, tree, [&](const Json& stand_in) {
      if (stand_in.is_number()) return present.tensor_of(stand_in);
      at::Tensor tensor = reader.at(stand_in.at("name")).whole();
      if (stand_in.contains(kAsFp64))
        tensor = tensor.to(stand_in[kAsFp64] == true ? at::kDouble : at::kFloat);
      return stand_in.at("host") ? tensor : tensor.to(opaque_device(optimizers.shards().plan()));
    });
  };
  plan.later([&engine_optimizer, stepper, load] {
    engine_optimizer.state().show();
    engine_optimizer.opaque()->assign(stepper->ranks());
    if (!stepper->spreads()) engine_optimizer.opaque()->gather();
    engine_optimizer.opaque_state().run(load);
  });
  return with_state;
}

}  // namespace tessera::optim
