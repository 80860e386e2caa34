#pragma once

#include <ATen/core/function_schema.h>

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

// Note [What an export bakes in]
// Export and tracing run the Python code once, and keep the operators with the arguments that they
// had then. A device is simply replaced by the model's. The mode is an argument of the operators
// that depend on it, so a program that was exported in training can evaluate: those arguments are
// turned off. The reverse fails, since evaluation leaves no sign of some dropout. Nor does anything
// show whether other random numbers, or a write to a buffer, stood under `if self.training`.
//
// A cast to the weights' dtype looks the same as a cast to fp32 for the sake of precision, so such
// a program is right only with the weights in the dtype of its export.
namespace tessera::exported {

/// The argument through which a call depends on its module's mode.
struct ModeArgument {
  size_t index = 0;
  bool trains = false;
  c10::IValue in_evaluation;
};

/// A call's argument at that index, if it is the same in every run.
using Literal = std::function<std::optional<c10::IValue>(size_t)>;

/// Nothing if the call does the same in both modes, as dropout with a rate of 0 does.
std::optional<ModeArgument> mode_argument(const c10::FunctionSchema& schema,
                                          const Literal& literal);

/// Whether the operator has such an argument at all.
bool takes_mode(const c10::FunctionSchema& schema);

/// Something that a program does, such as "draws random numbers with aten::rand".
struct Finding {
  size_t module = 0;
  std::string what;
};

/// Why a program may not be right in every mode and dtype. See Note [What an export bakes in].
struct BakedIn {
  void note(const ModeArgument& mode, Finding finding);
  bool was_exported_in_evaluation() const { return evaluates && !trains; }

  std::optional<Finding> trains;     ///< One sign of that mode.
  std::optional<Finding> evaluates;  ///< Likewise. Beside the other, it is a frozen module's.
  /// What it would go on doing in evaluation, and Python may not.
  std::vector<Finding> cannot_evaluate;
  std::set<at::ScalarType> dtypes;  ///< That its operators name.
  std::optional<std::string> custom_function;
};

}  // namespace tessera::exported
