#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "tessera/export.h"
#include "tessera/recompute.h"

namespace tessera {

/// A model that was written in Python. Its modules, parameters and buffers have Python's names.
///
/// `eval()` turns off dropout and makes norms use their running statistics, in the whole model or
/// in one of its modules. What was in evaluation mode when the model was exported stays so.
class TESSERA_API ExportedModel : public torch::nn::Module {
 public:
  using Module::Module;

  /// Takes and returns the tensors of Python's `forward`, flattened in the export's order, and
  /// moves the inputs to the model's device. Inputs that were no tensors are baked in, and are left
  /// out. An output that is a number comes as a tensor, and None as an undefined one.
  ///
  /// Throws `UsageError` for an input of the wrong shape or dtype, and for a mode or a dtype of the
  /// weights in which the file would not compute what Python does.
  virtual std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs) = 0;
};

struct ExportedOptions {
  /// A second export of the same model, made in evaluation mode, which runs after `eval()` on the
  /// first one's weights. It may be the same file, if the model does the same in both modes.
  std::filesystem::path evaluation = {};
  /// Patterns of the modules that run under `tessera::checkpoint`, such as "model.layers.*". Only
  /// for a .pt2 file.
  std::vector<std::string> recompute = {};
  CheckpointOptions recompute_options = {};
  /// Parameters of more than 65,536 elements in a .pt2 file have no memory until
  /// `Engine::initialize`, which gives each rank its share alone. False reads them all at once, for
  /// a model that also works without an engine.
  bool deferred = true;
  /// An export loses the `backward` of a custom `torch.autograd.Function`, so a model that has one
  /// is refused in training. Set this if that `backward` is the true derivative of its `forward`.
  bool ignore_custom_backward = false;
};

/// The model in a file of `torch.export.save` or of `torch.jit.save`, in training mode. Either file
/// is a program: load only one that you would run.
///
/// Throws `FileError` for a file that is damaged or holds what tessera cannot run, such as an
/// operator that this program has not registered.
TESSERA_API std::shared_ptr<ExportedModel> load_exported(const std::filesystem::path& file,
                                                         const ExportedOptions& options = {});

}  // namespace tessera
