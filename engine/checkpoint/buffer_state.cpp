#include "engine/checkpoint/buffer_state.h"

#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>

#include <map>

#include "engine/checkpoint/matching.h"
#include "engine/files/tensors.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::checkpoints {
namespace {

std::string fingerprint_of_buffer(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), tensor.sizes(),
                  checksum(files::bytes_of(tensor.detach().cpu().contiguous())));
}

}  // namespace

std::vector<LiveBuffer> live_buffers(const EngineCore& core) {
  std::map<std::string, at::Tensor> present;
  const auto collect = [&](const torch::nn::Module& module, const std::string& prefix) {
    for (const auto& item : module.named_buffers()) present[prefix + item.key()] = item.value();
  };
  collect(*core.model, "");
  for (const NamedModule& each : core.modules) collect(*each.module, each.name + ".");

  std::vector<LiveBuffer> buffers;
  for (ModelTensor entry : core.inventory->buffers()) {
    if (const auto now = present.find(entry.name()); now != present.end())
      entry.tensor = now->second;
    for (const std::string& name : entry.names) present.erase(name);
    const Changes changes{
        .resized = entry.tensor.sizes() != at::IntArrayRef(entry.first_sizes),
        .retyped = entry.tensor.dtype() != core.buffer_options.at(buffers.size()).dtype()};
    buffers.push_back({std::move(entry), changes});
  }
  for (const auto& [name, tensor] : present) {
    if (core.inventory->is_buffer(tensor) || core.inventory->find(tensor)) continue;
    buffers.push_back({.entry = {.tensor = tensor, .names = {name}},
                       .changes = {.resized = true, .retyped = true},
                       .late = true});
  }
  return buffers;
}

std::vector<LiveBuffer> first_buffers(const EngineCore& core) {
  std::vector<LiveBuffer> buffers = live_buffers(core);
  std::erase_if(buffers, [](const LiveBuffer& each) { return each.late; });
  return buffers;
}

void draft_buffers(Draft& draft, EngineCore& core) {
  const std::vector<LiveBuffer> buffers = live_buffers(core);
  const int rank = core.ranks.rank();
  std::vector<std::string> prints;
  std::vector<Changes> changes;
  for (const auto& [entry, own_changes, late] : buffers) {
    if (entry.tensor.layout() != at::kStrided) {
      throw UsageError("the buffer \"" + entry.name() + "\" is sparse, which a checkpoint cannot " +
                       "hold; keep it as a plain member instead of registering it");
    }
    prints.push_back(core.ranks.size() > 1 ? entry.name() + fingerprint_of_buffer(entry.tensor)
                                           : "");
    if (!late) changes.push_back(own_changes);
  }
  const zero::Ballots ballots = core.sequencer().meet(
      "the buffers", zero::pack(changes, rank == 0 ? prints : std::vector<std::string>()));
  for (const std::string& ballot : ballots) {
    std::vector<Changes> theirs;
    zero::unpack(ballot, theirs);
    for (size_t i = 0; i < changes.size(); ++i) {
      changes[i].resized |= theirs.at(i).resized;
      changes[i].retyped |= theirs.at(i).retyped;
    }
  }
  std::vector<Changes> skipped;
  std::vector<std::string> first;
  zero::unpack(ballots[0], skipped, first);

  draft.common["buffers"] = Json::array();
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto& [entry, own_changes, late] = buffers[i];
    const Changes any = late ? own_changes : changes[i];
    Json listed = {{"names", entry.names}};
    if (any.resized) listed["resized"] = true;
    if (any.retyped) listed["retyped"] = true;
    draft.common[late ? "late_buffers" : "buffers"].push_back(std::move(listed));
    if (rank != 0 && i < first.size() && prints[i] == first[i]) continue;
    draft.add_whole((rank == 0 ? "" : rank_prefix(rank)) + kBuffers + entry.name(), entry.tensor);
  }
}

Catalogue model_to_load(const Restoration& restoration, const Reader& reader, int rank,
                        bool strict) {
  Catalogue catalogue = reader.model(rank);
  Catalogue late = reader.late_buffers(rank);
  if (late.empty()) return catalogue;
  for (const LiveBuffer& buffer : live_buffers(restoration.core())) {
    for (const std::string& name : buffer.entry.names) catalogue.insert(late.extract(name));
  }
  if (strict && !late.empty()) {
    restoration.refuse("has the buffer " + files::excerpt(late.begin()->first) +
                           ", which the saved run made after initialize and the model lacks",
                       "register it before loading, for which an empty tensor will do, or set "
                       "load_module_strict to false to go without it");
  }
  catalogue.merge(late);
  return catalogue;
}

void plan_buffer(Restoration& restoration, const LiveBuffer& buffer, const Stored& stored) {
  const Form form = form_for_buffer(buffer.entry, buffer.changes, stored, restoration.source());
  restoration.later([tensor = buffer.entry.tensor, form, stored] {
    const c10::InferenceMode as_it_was_made(tensor.is_inference());
    reform(tensor, form);
    tensor.detach().copy_(stored.whole());
  });
}

}  // namespace tessera::checkpoints
