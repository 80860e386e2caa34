#include "engine/checkpoint/load_plan.h"

#include <ATen/ops/zeros.h>

#include "tessera/error.h"

namespace tessera::checkpoints {

int counterpart(const zero::Ranks& ranks, const Reader& reader) {
  return reader.ranks() == ranks.size() ? ranks.rank() : 0;
}

void require_shape(const std::string& name, at::IntArrayRef sizes, const Stored& stored,
                   const fs::path& source) {
  if (at::IntArrayRef(stored.shape.sizes) == sizes) return;
  files::refuse_file(source, shapes_of(name, sizes, stored),
                     "build the model that it is for, or give that tensor another name");
}

std::string shapes_of(const std::string& name, at::IntArrayRef sizes, const Stored& stored) {
  return c10::str("has \"", name, "\" in the shape ", at::IntArrayRef(stored.shape.sizes),
                  " and the model in ", sizes);
}

at::Tensor read_whole(const Stored& stored) {
  stored.verify({0, stored.shape.numel()});
  return stored.whole();
}

void LoadPlan::refuse(const std::string& cause, std::string_view remedy) const {
  files::refuse_file(source_, cause, remedy);
}

void LoadPlan::refuse_manifest(const std::string& cause) const {
  files::refuse_file(source_ / kManifest, cause, kRestore);
}

int64_t LoadPlan::count(const Json& object, const char* key, int64_t least, int64_t most) const {
  const Json& value = object.at(key);
  const int64_t number = value.is_number_integer() ? value.get<int64_t>() : -1;
  if (number >= least && number <= most) return number;
  refuse_manifest(c10::str("has the impossible ", key, " ", files::excerpt(value.dump())));
}

double LoadPlan::amount(const Json& object, const char* key) const {
  const auto number = object.at(key).get<double>();
  if (number >= 0) return number;
  refuse_manifest(c10::str("has the impossible ", key, " ", number));
}

void LoadPlan::log_later(LogLevel level, std::string text) {
  later([&log = log_, level, text = std::move(text)] { log(level, text); });
}

void LoadPlan::stream(const zero::Parameter& parameter, const Stored* stored, Write write) {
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

void LoadPlan::stream_into(const zero::Parameter& parameter, const Stored* stored,
                           const std::function<offload::Array&()>& array) {
  stream(parameter, stored, [array](Range part, const at::Tensor& values) {
    array().write(part, values.to(array().dtype()));
  });
}

void LoadPlan::agree(zero::ShardedModel& sharded) const {
  // Whole units are published, so what stays must be the same on all ranks.
  std::vector<size_t> staying;
  for (const zero::Parameter& each : sharded.parameters()) {
    if (!replaced_.contains(each.index)) staying.push_back(each.index);
  }
  sharded.replicas().require_same(staying);
  sharded.order().barrier("the end of the checks");
}

void LoadPlan::carry_out(zero::ShardedModel& sharded) const {
  sharded.context().drain();
  try {
    for (const std::function<void()>& change : changes_) change();
    sharded.context().finish();
  } catch (const FileError& error) {
    // That type promises an unchanged engine.
    throw Error(c10::str("the engine is half loaded, so load it again: ", error.what()));
  }
  sharded.all_gather_weights("the loaded weights");
  for (const size_t index : replaced_) sharded.parameters()[index].writes = 0;
}

}  // namespace tessera::checkpoints
