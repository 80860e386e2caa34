#include "engine/checkpoint/opaque_state.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "engine/checkpoint/archive.h"
#include "engine/files/tensors.h"
#include "engine/modules/lamb.h"
#include "engine/modules/muon.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

/// What an optimizer saves now. Each tensor in the tree is an index into `tensors`.
struct Contents {
  explicit Contents(const optim::Optimizer& optimizer) {
    torch::serialize::OutputArchive archive;
    optimizer.save(archive);
    tree = to_tree(archive, [this](const at::Tensor& tensor) {
      tensors.push_back(tensor);
      return tensors.size() - 1;
    });
  }

  bool has_usual_layout() const {
    return tree.contains("param_groups") && tree.contains("state") &&
           tree["state"].contains("archive");
  }

  Json tree;
  std::vector<at::Tensor> tensors;
};

/// The key of a parameter in the usual layout.
std::string key_of(const zero::Parameter& parameter) {
  return std::to_string(reinterpret_cast<size_t>(parameter.tensor.unsafeGetTensorImpl()));
}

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
void rehearse_entry(const Reader& reader, const Json& entry, const optim::Optimizer& optimizer,
                    const zero::Parameter& parameter) {
  torch::serialize::InputArchive archive;
  rehearse(reader, entry, archive);
  if (typeid(optimizer) != typeid(Lamb) && typeid(optimizer) != typeid(Muon)) return;
  Moments moments;
  moments.serialize(archive);
  const auto fits = [&](const at::Tensor& each) {
    return each.defined() && each.sizes() == at::IntArrayRef(parameter.sizes);
  };
  TORCH_CHECK(moments.step() > 0 && fits(moments.exp_avg()) &&
                  (!moments.exp_avg_sq().defined() || fits(moments.exp_avg_sq())),
              "the moments of ", parameter.name, " do not fit it");
}

}  // namespace

void draft_opaque(Draft& draft, EngineCore& core, optim::Managed& managed) {
  const optim::Optimizer& optimizer = *managed.object();
  const int rank = core.ranks.rank();
  Contents contents(optimizer);
  if (contents.tree.empty()) {
    const std::string remedy =
        "; override save and load in " + c10::demangle(typeid(optimizer).name());
    if (!optimizer.state().empty()) {
      throw UsageError(optim::title(managed.name()) + " holds state and saves none" + remedy);
    }
    core.log(LogLevel::notice,
             optim::title(managed.name()) + " saves nothing; if it has state" + remedy.substr(1));
  }
  const bool steps_on_cpu = optim::opaque_device(core.shards->plan()).is_cpu();
  std::string digest;
  const auto store = [&](Json& tree, bool digests) {
    for_each_tensor(tree, [&](Json& stand_in) {
      const at::Tensor& tensor = contents.tensors.at(stand_in.get<size_t>());
      const std::string name = c10::str(rank_prefix(rank), "optimizer/", draft.entries.size());
      draft.add_whole(name, tensor);
      // An optimizer on an accelerator may keep its counts on the host. On the CPU, only the
      // dtype tells a count from what belongs beside the parameter.
      const bool counts = !steps_on_cpu || !tensor.is_floating_point();
      stand_in = {{"name", name}, {"host", tensor.is_cpu() && tensor.dim() == 0 && counts}};
      if (digests) digest += checksum(files::bytes_of(tensor.detach().cpu().contiguous()));
    });
  };
  Json own = {{"parameters", Json::object()}, {"steps", Json::array()}};
  for (const auto& [index, stepping_rank] : managed.opaque()->ranks()) {
    const zero::Parameter& parameter = core.shards->parameters()[index];
    if (stepping_rank != rank) continue;
    own["steps"].push_back(parameter.name);
    if (!contents.has_usual_layout()) continue;
    Json& entries = contents.tree["state"]["archive"];
    if (!entries.contains(key_of(parameter))) continue;
    store(own["parameters"][parameter.name] = entries[key_of(parameter)].at("archive"), false);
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

  draft.own["optimizers"][managed.name()] = std::move(own);
}

std::vector<size_t> plan_opaque(Restoration& restoration, const Reader& reader,
                                optim::Managed& managed) {
  EngineCore& core = restoration.core();
  std::vector<const Json*> saved;
  for (const Json& each : reader.manifest().at("ranks")) {
    saved.push_back(&each.at("optimizers").at(managed.name()));
  }
  const bool same_ranks = reader.ranks() == core.ranks.size();
  const auto like_first = [&](const Json* each) {
    return each->at("digest") == saved[0]->at("digest");
  };
  if (!same_ranks && !std::ranges::all_of(saved, like_first)) {
    restoration.refuse(
        c10::str("has state that ", optim::title(managed.name()), " saved for each of ",
                 reader.ranks(), " ranks outside its state(), which cannot be shared out anew"),
        "load it on as many ranks, or set load_optimizer_states to false");
  }
  std::map<size_t, int> ranks;
  std::map<size_t, Json> entries;
  // A parameter that is new to the run keeps the state that the constructor built for it.
  std::vector<bool> is_new;
  for (const zero::Parameter& each : core.shards->parameters()) is_new.push_back(!each.updated);
  for (size_t rank = 0; rank < saved.size(); ++rank) {
    for (const Json& name : elements_of(saved[rank]->at("steps"))) {
      const std::optional<size_t> index = core.inventory->look_up(name);
      if (!index) continue;
      is_new[*index] = false;
      if (same_ranks) ranks[*index] = static_cast<int>(rank);
    }
    for (const auto& [name, entry] : members_of(saved[rank]->at("parameters"))) {
      if (const auto index = core.inventory->look_up(name)) entries[*index] = entry;
    }
  }
  // A copy, since the engine must not change yet.
  auto stepper = std::make_shared<optim::OpaqueStepper>(*managed.opaque());
  stepper->assign(ranks);
  std::vector<size_t> with_state;
  with_state.reserve(entries.size());
  for (const auto& entry : entries) with_state.push_back(entry.first);
  stepper->spread(with_state);
  std::erase_if(entries, [&](const auto& entry) {
    return stepper->rank_of(entry.first) != core.ranks.rank();
  });

  const Json extras = saved[same_ranks ? core.ranks.rank() : 0]->at("extras");
  torch::serialize::InputArchive rehearsed;
  rehearse(reader, extras, rehearsed);
  for (auto& [index, entry] : entries) {
    const zero::Parameter& parameter = core.shards->parameters()[index];
    rehearse_entry(reader, entry, *managed.object(), parameter);
    if (!parameter.sizes.empty()) continue;
    // An older checkpoint may mark all of a scalar's state as the host's, its moments too.
    bool all_on_host = true;
    for_each_tensor(entry, [&](Json& stand_in) { all_on_host &= stand_in["host"] == true; });
    if (!all_on_host) continue;
    for_each_tensor(entry, [&](Json& stand_in) {
      if (c10::isFloatingType(reader.at(stand_in["name"]).dtype)) stand_in["host"] = false;
    });
  }

  restoration.later([=, &core, &managed, &reader] {
    managed.opaque()->assign(stepper->ranks());
    optim::Optimizer& optimizer = *managed.object();
    // The groups come from the optimizer as it is now, whose keys are today's.
    const Contents present(optimizer);
    Json tree = present.has_usual_layout() ? present.tree : Json::object();
    tree.update(extras);
    if (present.has_usual_layout()) {
      Json& state = tree["state"]["archive"];
      for (const zero::Parameter& each : core.shards->parameters()) {
        if (!is_new[each.index]) state.erase(key_of(each));
      }
      for (const auto& [index, entry] : entries) {
        state[key_of(core.shards->parameters()[index])] = {{"archive", entry}};
      }
    }
    const auto get = [&](const Json& stand_in) {
      if (stand_in.is_number()) return present.tensors.at(stand_in.get<size_t>());
      const at::Tensor tensor = reader.at(stand_in.at("name")).whole();
      return stand_in.at("host") ? tensor : tensor.to(optim::opaque_device(core.shards->plan()));
    };
    torch::serialize::InputArchive archive;
    from_tree(tree, get, archive);
    optimizer.state().clear();
    optimizer.load(archive);
  });
  return with_state;
}

}  // namespace tessera::checkpoints
