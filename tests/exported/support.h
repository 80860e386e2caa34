#pragma once

#include <tessera/exported_model.h>

#include "engine/files/tensors.h"
#include "engine/files/weight_files.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {

/// What make_exports.py has written, beside the build's bin/.
inline std::filesystem::path exported_file(const std::string& name = "") {
  return std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / "exports" /
         name;
}

inline std::shared_ptr<ExportedModel> load_small(const std::string& name,
                                                 const ExportedOptions& options = {}) {
  return load_exported(exported_file(name), options);
}

/// Those whose names start with `prefix`, without it, in the order of their names.
inline StateDict read_tensors(const std::filesystem::path& path, const std::string& prefix = "") {
  const files::WeightFiles file(path);
  StateDict tensors;
  for (const std::string& name : file.names()) {
    if (!name.starts_with(prefix)) continue;
    const files::TensorInfo& info = *file.find(name);
    const at::Tensor values = at::empty(info.shape, files::dtype_named(info.dtype).value());
    file.read(name, 0, files::bytes_of(values));
    tensors.insert(name.substr(prefix.size()), values);
  }
  return tensors;
}

inline std::vector<at::Tensor> some_signals(at::ScalarType dtype = at::kFloat) {
  const Batch batch{.dtype = dtype};
  return {batch.normal({5, 2, 8}), batch.normal({5, 1}, 1)};
}

inline at::Tensor some_tokens() { return Batch().tokens(256, {2, 9}); }

}  // namespace tessera::testing
