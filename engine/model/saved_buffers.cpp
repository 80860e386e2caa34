#include "engine/model/saved_buffers.h"

#include <c10/core/InferenceMode.h>

#include "engine/files/tensors.h"
#include "engine/model/matching.h"
#include "tessera/error.h"

namespace tessera {

using checkpoints::Catalogue;
using checkpoints::Changes;
using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::Reader;
using checkpoints::SavePlan;
using checkpoints::Stored;

namespace {

struct BufferSummary {
  static auto fields(auto& self) { return std::tie(self.changes, self.fingerprints); }

  std::vector<Changes> changes;
  std::vector<std::string> fingerprints;  ///< Only rank 0 sends its own.
};

std::string fingerprint_of_buffer(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), tensor.sizes(),
                  checkpoints::checksum(files::bytes_of(tensor.detach().cpu().contiguous())));
}

}  // namespace

void save_buffers(SavePlan& plan, const Model& model, zero::Ranks& ranks) {
  const std::vector<LiveBuffer> buffers = model.live_buffers();
  const int rank = ranks.rank();
  std::vector<std::string> prints;
  std::vector<Changes> changes;
  for (const auto& [entry, own_changes, late] : buffers) {
    if (entry.tensor.layout() != at::kStrided) {
      throw UsageError("the buffer \"" + entry.name() + "\" is sparse, which a checkpoint cannot " +
                       "hold; keep it as a plain member instead of registering it");
    }
    prints.push_back(ranks.size() > 1 ? entry.name() + fingerprint_of_buffer(entry.tensor) : "");
    if (!late) changes.push_back(own_changes);
  }
  const std::vector<BufferSummary> all = ranks.order().all_gather(
      "the buffers", BufferSummary{changes, rank == 0 ? prints : std::vector<std::string>()});
  for (const BufferSummary& theirs : all) {
    for (size_t i = 0; i < changes.size(); ++i) {
      changes[i].resized |= theirs.changes.at(i).resized;
      changes[i].retyped |= theirs.changes.at(i).retyped;
    }
  }
  const std::vector<std::string>& first = all[0].fingerprints;

  plan.common["buffers"] = Json::array();
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto& [entry, own_changes, late] = buffers[i];
    const Changes any = late ? own_changes : changes[i];
    Json listed = {{"names", entry.names}};
    if (any.resized) listed["resized"] = true;
    if (any.retyped) listed["retyped"] = true;
    if (!entry.persistent) listed["persistent"] = false;
    plan.common[late ? "late_buffers" : "buffers"].push_back(std::move(listed));
    if (rank != 0 && i < first.size() && prints[i] == first[i]) continue;
    plan.add_whole(
        (rank == 0 ? "" : checkpoints::rank_prefix(rank)) + checkpoints::kBuffers + entry.name(),
        entry.tensor);
  }
}

Catalogue tensors_to_load(const LoadPlan& plan, const Model& model, const Reader& reader, int rank,
                          bool strict) {
  Catalogue catalogue = reader.model(rank);
  Catalogue late = reader.late_buffers(rank);
  if (late.empty()) return catalogue;
  for (const LiveBuffer& buffer : model.live_buffers()) {
    for (const std::string& name : buffer.entry.names) catalogue.insert(late.extract(name));
  }
  if (strict && !late.empty()) {
    plan.refuse("has the buffer " + files::excerpt(late.begin()->first) +
                    ", which the saved run made after initialize and the model lacks",
                "register it before loading, for which an empty tensor will do, or set "
                "load_module_strict to false to go without it");
  }
  catalogue.merge(late);
  return catalogue;
}

void plan_buffer(LoadPlan& plan, const LiveBuffer& buffer, const Stored& stored) {
  const TensorMeta meta = meta_for_buffer(buffer.entry, buffer.changes, stored, plan.source());
  plan.later([tensor = buffer.entry.tensor, meta, stored] {
    const c10::InferenceMode as_it_was_made(tensor.is_inference());
    reallocate(tensor, meta);
    tensor.detach().copy_(stored.whole());
  });
}

}  // namespace tessera
