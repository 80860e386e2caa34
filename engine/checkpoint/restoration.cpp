#include "engine/checkpoint/restoration.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <set>

#include "engine/checkpoint/buffer_state.h"
#include "engine/checkpoint/matching.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

std::string sample_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  std::string text;
  for (size_t i = 0; i < std::min(kShown, names.size()); ++i) {
    text += (i == 0 ? "" : ", ") + files::excerpt(names[i]);
  }
  return c10::str(names.size(), " (", text, names.size() > kShown ? ", ...)" : ")");
}

}  // namespace

at::Tensor read_whole(const Stored& stored) {
  stored.verify({0, stored.shape.numel()});
  return stored.whole();
}

void Restoration::refuse(const std::string& cause, std::string_view remedy) const {
  files::refuse_file(source_, cause, remedy);
}

void Restoration::refuse_manifest(const std::string& cause) const {
  files::refuse_file(source_ / kManifest, cause, kRestore);
}

int64_t Restoration::count(const Json& object, const char* key, int64_t least, int64_t most) const {
  const Json& value = object.at(key);
  const int64_t number = value.is_number_integer() ? value.get<int64_t>() : -1;
  if (number >= least && number <= most) return number;
  refuse_manifest(c10::str("has the impossible ", key, " ", files::excerpt(value.dump())));
}

double Restoration::amount(const Json& object, const char* key) const {
  const auto number = object.at(key).get<double>();
  if (number >= 0) return number;
  refuse_manifest(c10::str("has the impossible ", key, " ", number));
}

void Restoration::log_later(LogLevel level, std::string text) {
  later([this, level, text = std::move(text)] { core_.log(level, text); });
}

const Stored* Restoration::find(const Reader& reader, const std::string& prefix,
                                const zero::Parameter& parameter) const {
  for (const std::string& name : core_.inventory->parameters()[parameter.index].names) {
    if (const Stored* stored = reader.find(prefix + name)) return stored;
  }
  return nullptr;
}

void Restoration::stream(const zero::Parameter& parameter, const Stored* stored, Write write) {
  const Range owned = parameter.range & parameter.unit->owned();
  const auto within = [first = parameter.range.begin](Range part) {
    return Range{part.begin - first, part.end - first};
  };
  std::function<at::Tensor(Range)> read = [](Range part) { return at::zeros({part.size()}); };
  bool reorders = false;
  if (stored != nullptr) {
    require_shape(parameter.name, parameter.sizes, *stored, source_);
    reorders = stored->shape.order != Shape::of(parameter.sizes, parameter.strides).order;
    if (!owned.empty()) stored->verify(within(reorders ? parameter.range : owned));
    read = stored->read;
  }
  // Between memory formats, the tensor passes through memory whole.
  if (reorders) {
    read = [&parameter, all = *stored](Range part) {
      return parameter.flatten(all.whole()).slice(0, part.begin, part.end);
    };
  }
  later([=, write = std::move(write)] {
    constexpr int64_t kChunkNumel = kChunkBytes / sizeof(float);
    for (const Range& part : owned.chunks(reorders ? INT64_MAX : kChunkNumel)) {
      write(part, read(within(part)));
    }
  });
}

void Restoration::stream_into(const zero::Parameter& parameter, const Stored* stored,
                              const std::function<offload::Array&()>& array) {
  stream(parameter, stored, [array](Range part, const at::Tensor& values) {
    array().write(part, values.to(array().dtype()));
  });
}

LoadReport Restoration::match_model(Catalogue catalogue, const std::vector<std::string>& excused,
                                    const char* strictness) {
  LoadReport report{source_};
  const std::set<std::string> left_out(excused.begin(), excused.end());
  const Rivals rivals = strictness != nullptr ? Rivals::refused : Rivals::left;
  const auto take = [&](const ModelTensor& tensor, bool needed) {
    std::optional<Stored> found = take_for(tensor, catalogue, rivals, source_);
    if (!found && needed)
      (left_out.contains(tensor.name()) ? report.excluded : report.missing)
          .push_back(tensor.name());
    return found;
  };
  for (const zero::Parameter& parameter : core_.shards->parameters()) {
    const ModelTensor& entry = core_.inventory->parameters()[parameter.index];
    const std::optional<Stored> stored = take(entry, /*needed=*/true);
    if (!stored) continue;
    require_fits_parameter(entry, parameter.sizes, *stored, source_);
    replaced_.insert(parameter.index);
    const bool kept = exact_.contains(parameter.index);
    stream(parameter, &*stored, [&parameter, kept](Range part, const at::Tensor& values) {
      // A weight that does not train gets no master from this.
      const bool exact = kept || parameter.tensor.requires_grad() || parameter.updated;
      parameter.unit->write_values(part, exact ? values : values.to(parameter.unit->plan().dtype));
    });
    later([&parameter] { parameter.tensor.unsafeGetTensorImpl()->bump_version(); });
  }
  for (const LiveBuffer& buffer : live_buffers(core_)) {
    const std::optional<Stored> stored = take(buffer.entry, /*needed=*/!buffer.late);
    if (stored) plan_buffer(*this, buffer, *stored);
  }
  if (!report.excluded.empty()) {
    log_later(LogLevel::notice, "the checkpoint was saved without frozen parameters, and " +
                                    sample_of(report.excluded) +
                                    " keep their values; fill them as the saved run did");
  }
  for (const auto& entry : catalogue) report.unexpected.push_back(entry.first);
  if (strictness == nullptr || (report.missing.empty() && report.unexpected.empty())) return report;
  refuse(c10::str("does not fit the model: of the model's tensors it lacks ",
                  sample_of(report.missing), ", and of its own the model lacks ",
                  sample_of(report.unexpected)),
         c10::str("set ", strictness, " to false to load the rest"));
}

void Restoration::carry_out() {
  core_.require_known_parameters();
  // Whole units are published below, so what stays must be the same on all ranks.
  std::vector<size_t> staying;
  for (const zero::Parameter& each : core_.shards->parameters()) {
    if (!replaced_.contains(each.index)) staying.push_back(each.index);
  }
  core_.replicas->require_same(staying);
  core_.sequencer().meet("the end of the checks");
  const std::string earlier = std::exchange(
      core_.broken, "an earlier load failed part of the way; load a checkpoint again");
  core_.store->drain();
  try {
    for (const std::function<void()>& change : changes_) change();
    core_.store->finish();
  } catch (const FileError& error) {
    // That type promises an unchanged engine.
    throw Error(c10::str("the engine is half loaded, so load it again: ", error.what()));
  }
  core_.sequencer().lockstep("the loaded weights", [&] {
    for (zero::Unit& unit : core_.shards->units()) core_.shards->publish(unit);
  });
  for (const size_t index : replaced_) core_.shards->parameters()[index].writes = 0;
  core_.statistics->accept();
  core_.broken = earlier;
}

}  // namespace tessera::checkpoints
