#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/model/python_state.h"
#include "integrations/exported/baked_in.h"
#include "integrations/exported/operand.h"
#include "tessera/exported_model.h"

namespace tessera::exported {

/// What a file computes, on the tensors of a `PythonModel`.
class Forward {
 public:
  virtual ~Forward() = default;

  virtual const BakedIn& baked_in() const = 0;
  /// Its modules, as its findings and `Conditions::training` count them. The root is the first.
  virtual std::vector<std::string> module_paths() const = 0;
  /// The inputs are on the device already.
  virtual std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                                      const std::shared_ptr<const Conditions>& conditions) = 0;
};

/// A tree of modules that hold Python's tensors under Python's names. Its `forward` runs a file's
/// program, unless that would be wrong. See Note [What an export bakes in].
class PythonModel final : public ExportedModel, public PythonState {
 public:
  PythonModel(const std::string& class_name, bool ignores_custom_backward);

  /// These add the modules above the name too, where they are missing. They throw
  /// `UsageError` for a name that is taken.
  void add_module(const std::string& path, const std::string& class_name);
  void add_parameter(const std::string& name, const at::Tensor& tensor);
  void add_buffer(const std::string& name, const at::Tensor& tensor, bool persistent);
  bool has_tensor(const std::string& name) const { return tensors_.contains(name); }
  /// For a second export. Throws `UsageError` unless the first has it, in that shape.
  const at::Tensor& tensor_named(const std::string& name, at::IntArrayRef sizes) const;

  /// `evaluation` may be null.
  void set_programs(std::unique_ptr<Forward> main, std::unique_ptr<Forward> evaluation);

  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs) override;

 private:
  struct Place {
    torch::nn::Module* module;
    PythonState* state;
  };
  struct Weight {
    std::string name;
    at::Tensor tensor;
    at::ScalarType exported_as;
  };
  struct Bound {
    std::unique_ptr<Forward> program;
    std::vector<std::string> paths;
    std::vector<const torch::nn::Module*> modules;
  };

  Place place_of(const std::string& path, const std::string& class_name = "");
  std::pair<Place, std::string> claim(const std::string& name, const at::Tensor& tensor);
  Bound bind(std::unique_ptr<Forward> program);
  void require_mode(const Bound& bound, const std::vector<bool>& training) const;
  void require_dtypes(const BakedIn& baked_in) const;

  bool ignores_custom_backward_;
  std::map<std::string, Place> places_;
  /// In case the user replaces one.
  std::vector<std::shared_ptr<torch::nn::Module>> children_;
  std::map<std::string, at::Tensor> tensors_;
  std::set<const c10::TensorImpl*> registered_;
  std::vector<Weight> weights_;
  Bound main_;
  Bound evaluation_;
};

}  // namespace tessera::exported
