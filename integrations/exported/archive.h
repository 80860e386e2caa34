#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "engine/files/file.h"
#include "integrations/exported/program/program.h"

namespace tessera::exported {

/// One of PyTorch's zip files. It stays open, and may be read from several threads. What is wrong
/// with it is a `FileError`.
class Archive {
 public:
  enum class Kind { pt2, torchscript };

  explicit Archive(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  Kind kind() const { return kind_; }

  // The rest is for a .pt2 file.

  Program program() const;
  /// Its weights and constants by name. Each lies within its record.
  std::map<std::string, Payload> payloads() const;
  /// A new CPU tensor with the payload's strides.
  at::Tensor read(const Payload& payload) const;

 private:
  struct Record {
    int64_t header = 0;
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  void list_records();
  const Record& record(const std::string& name) const;
  std::string text(const std::string& name) const;

  files::InputFile file_;
  std::map<std::string, Record> records_;
  Kind kind_ = Kind::pt2;
};

/// From the numbering of a .pt2 file. Throws `UsageError` for a number that LibTorch lacks.
at::ScalarType dtype_numbered(int64_t number);

}  // namespace tessera::exported
