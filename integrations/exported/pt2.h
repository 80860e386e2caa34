#pragma once

#include <memory>

#include "integrations/exported/archive.h"
#include "integrations/exported/python_model.h"

namespace tessera::exported {

/// The program of a .pt2 file. If `model` is null, this builds it with the file's weights, and
/// otherwise it uses those of `model`. Throws `UsageError` with a cause that lacks the file's name.
std::unique_ptr<Forward> load_pt2(const std::shared_ptr<const Archive>& archive,
                                  const ExportedOptions& options,
                                  std::shared_ptr<PythonModel>& model);

}  // namespace tessera::exported
