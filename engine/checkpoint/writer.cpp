#include "engine/checkpoint/writer.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "engine/files/json_file.h"
#include "engine/files/safetensors.h"
#include "engine/files/tensors.h"
#include "tessera/error.h"
#include "tessera/world.h"
#include "zero/comm/message.h"

namespace tessera::checkpoints {
namespace {

constexpr const char* kNotSaved = "the checkpoint was not saved, and earlier ones are intact";

/// Returns this rank's descriptions of its tensors.
Json write_shard(const SavePlan& plan, const fs::path& path, int rank,
                 const files::Sources& sources) {
  // The sequence is new in rank 0's folder.
  if (std::error_code ignored; fs::exists(path, ignored)) {
    files::refuse_file(path, "belongs to another checkpoint, which rank 0 cannot see",
                       "save to one folder that all ranks share");
  }
  std::vector<files::TensorInfo> infos;
  infos.reserve(plan.entries.size());
  for (const Entry& entry : plan.entries) {
    infos.push_back({entry.name, files::name_of(entry.dtype, entry.name), {entry.range.size()}});
  }
  files::SafetensorsWriter writer(path, infos, {}, sources);
  Json tensors = Json::object();
  for (const Entry& entry : plan.entries) {
    Json piece = {{"rank", rank},
                  {"begin", entry.range.begin},
                  {"end", entry.range.end},
                  {"dtype", files::name_of(entry.dtype, entry.name)},
                  {"checksums", Json::array()}};
    for (const Range& chunk : entry.chunks()) {
      const at::Tensor values = entry.read(chunk);
      piece["checksums"].push_back(checksum(files::bytes_of(values)));
      writer.append(files::bytes_of(values));
    }
    Json& tensor = tensors[entry.name];
    tensor = {{"shape", entry.shape.sizes}, {"pieces", Json::array({std::move(piece)})}};
    if (!entry.shape.order.empty()) tensor["order"] = entry.shape.order;
  }
  writer.finish();
  return tensors;
}

/// Whether a reader would take so many values, so deeply nested. `values` counts them.
bool within_limits(const Json& node, int64_t depth, int64_t& values) {
  if (++values > files::kMaxJsonValues) return false;
  if (!node.is_structured()) return true;
  return depth < files::kMaxJsonDepth &&
         std::all_of(node.begin(), node.end(),
                     [&](const Json& each) { return within_limits(each, depth + 1, values); });
}

int version_for(const Json& tensors) {
  const bool has_compact = std::ranges::any_of(members_of(tensors), [](const auto& each) {
    return each.first.starts_with(kCorrections) || each.first.starts_with(kExponents);
  });
  return has_compact ? kVersion : 1;
}

void publish(Json manifest, const std::vector<std::string>& reports, const Destination& to,
             int64_t sequence, const files::Sources& sources) {
  const fs::path folder = to.root / to.tag;
  Json tensors = Json::object();
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const fs::path shard = folder / shard_name(static_cast<int>(rank), sequence);
    if (!fs::exists(shard)) {
      files::refuse_file(shard, "was written by its rank, but rank 0 cannot see it",
                         "save to one folder that all ranks share");
    }
    Json report = Json::parse(reports[rank]);
    manifest["ranks"].push_back(std::move(report["own"]));
    for (const auto& [name, tensor] : report["tensors"].items()) {
      if (tensors.contains(name)) {
        tensors[name]["pieces"].push_back(std::move(tensor["pieces"][0]));
      } else {
        tensors[name] = std::move(tensor);
      }
    }
  }
  manifest["format"] = "tessera checkpoint";
  manifest["version"] = version_for(tensors);
  manifest["sequence"] = sequence;
  if (to.latest) manifest["latest_as"] = to.tag;
  manifest["lineage"] = {{"writer", to.run.writer}, {"saves", to.run.saves}};
  manifest["tensors"] = std::move(tensors);
  const std::string text = seal(manifest);
  int64_t values = 1;  // The checksum.
  if (std::ssize(text) > files::kMaxJsonBytes || !within_limits(manifest, 0, values)) {
    files::refuse_file(folder / kManifest, "would be too large or too deeply nested to load",
                       "save fewer tensors, and an optimizer's long lists as tensors");
  }
  files::publish_text(folder / kManifest, text, sources);
}

/// Runs `work` on every rank, and returns their results or throws the first failure on all.
std::vector<std::string> together(zero::HostTransport& transport, int lane, const char* outcome,
                                  const std::function<std::string()>& work) {
  std::string result;
  std::string failure;
  try {
    result = work();
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::vector<std::string> results = transport.share(zero::pack(result, failure), lane);
  for (size_t rank = 0; rank < results.size(); ++rank) {
    zero::unpack(std::string(results[rank]), results[rank], failure);
    if (failure.empty()) continue;
    throw FileError(c10::str(outcome, "; rank ", rank, ": ", failure));
  }
  return results;
}

}  // namespace

Writer::Writer(Destination destination, zero::HostTransport& transport, int lane)
    : to_(std::move(destination)), transport_(transport), lane_(lane) {
  const std::vector<std::string> results =
      together(transport, lane, kNotSaved, [&]() -> std::string {
        if (transport.rank() != 0) return "";
        // It gives up before the other ranks do. A lone rank's time-out may be 0.
        lock_ = std::make_unique<RootLock>(
            to_.root,
            (transport.timeout().count() > 0 ? transport.timeout() : WorldOptions().timeout) / 2);
        const Claim own = claim_tag(to_);
        return zero::pack(own.tag, own.warnings, own.predecessor.string(),
                          open_tag(to_.root, own.tag));
      });
  std::string predecessor;
  zero::unpack(results[0], claim_.tag, claim_.warnings, predecessor, sequence_);
  claim_.predecessor = predecessor;
  to_.tag = claim_.tag;
}

void Writer::write(const SavePlan& plan, const std::function<void()>& on_latest) const {
  const bool leads = transport_.rank() == 0;
  const char* outcome = kNotSaved;
  const auto as_leader = [&](const std::function<void()>& work) {
    together(transport_, lane_, outcome, [&] {
      if (leads) work();
      return "";
    });
  };
  const files::Sources sources = {claim_.predecessor};
  try {
    const std::vector<std::string> reports = together(transport_, lane_, outcome, [&] {
      const fs::path folder = to_.root / to_.tag;
      if (!leads) files::create_folder(folder);
      const Json tensors = write_shard(plan, folder / shard_name(transport_.rank(), sequence_),
                                       transport_.rank(), sources);
      return Json{{"own", plan.own}, {"tensors", tensors}}.dump();
    });
    as_leader([&] { publish(plan.common, reports, to_, sequence_, sources); });
    outcome = "the checkpoint is saved and loads by its tag, but the folder could not be updated";
    as_leader([&] {
      if (to_.latest) {
        publish_latest(to_.root, to_.tag);
        on_latest();
      } else {
        tidy(to_.root);
      }
      prune(to_.root, to_.run, to_.keep_last);
    });
  } catch (const FileError&) {
    if (leads) tidy(to_.root);  // A full disk should not stay full.
    throw;
  }
}

}  // namespace tessera::checkpoints
