#pragma once

#include <filesystem>
#include <memory>

#include "integrations/exported/python_model.h"

namespace tessera::exported {

/// As `load_pt2`, through LibTorch's own loader and interpreter.
std::unique_ptr<Forward> load_torchscript(const std::filesystem::path& file,
                                          const ExportedOptions& options,
                                          std::shared_ptr<PythonModel>& model);

}  // namespace tessera::exported
