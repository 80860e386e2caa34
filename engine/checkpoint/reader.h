#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/manifest.h"
#include "engine/files/safetensors.h"
#include "tessera/config.h"

namespace tessera::checkpoints {

/// A tensor in a file.
struct Stored {
  at::Tensor whole() const;

  Shape shape;
  at::ScalarType dtype = at::kFloat;
  /// Throws `FileError` if those elements are damaged or missing.
  std::function<void(Range)> verify;
  /// Those elements, in the stored order, as a new host tensor. It does not verify them.
  std::function<at::Tensor(Range)> read;
  /// Its name where it lies, which the names of a tied tensor share.
  std::string key;
  Changes changes = {};
};

using Catalogue = std::map<std::string, Stored>;

/// One checkpoint. It opens a rank's file when a part of that is first wanted.
class Reader {
 public:
  /// Throws `FileError` for a manifest that is missing, damaged or of a later version.
  explicit Reader(fs::path folder);

  const fs::path& folder() const { return folder_; }
  const Json& manifest() const { return manifest_->json(); }
  const Manifest& parsed() const { return *manifest_; }
  int ranks() const { return manifest_->ranks(); }
  Config client_state() const;

  const Stored* find(const std::string& name) const;
  /// What it has under `prefix` and any of a tied tensor's names.
  const Stored* find(const std::string& prefix, std::span<const std::string> names) const {
    for (const std::string& name : names) {
      if (const Stored* stored = find(prefix + name)) return stored;
    }
    return nullptr;
  }
  /// Throws `FileError` if the manifest lacks it.
  const Stored& at(const std::string& name) const;
  /// The weights and buffers under each of their names, with the buffers of `rank`.
  Catalogue model(int rank) const { return catalogue_of(manifest_->model(rank)); }
  Catalogue late_buffers(int rank) const { return catalogue_of(manifest_->late_buffers(rank)); }

  /// Runs `work`, and turns a surprise in the manifest's structure into a `FileError`.
  void guarded(const std::function<void()>& work) const { manifest_->guarded(work); }

 private:
  Catalogue catalogue_of(const std::vector<ModelEntry>& entries) const;

  fs::path folder_;
  std::shared_ptr<const Manifest> manifest_;
  Catalogue tensors_;
};

/// The tensors of a safetensors file, an index or a folder of them.
Catalogue catalogue_of_files(const fs::path& path);

}  // namespace tessera::checkpoints
