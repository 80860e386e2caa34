#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>
#include <vector>

#include "integrations/exported/program/program.h"

namespace tessera::exported {

/// What one forward runs under. A recomputation in its backward runs under the same.
struct Conditions {
  at::Device device = at::kCPU;
  std::vector<bool> training;  ///< By module.
};

/// The values of one run, each from its definition to its last use.
struct Frame {
  std::shared_ptr<const Conditions> conditions;
  std::vector<c10::IValue> values;
};

/// An argument of the program, as the type that its operator takes. That is what Python's binding
/// does at each call, such as to make a tensor of the 1 in `x + 1`.
class Operand {
 public:
  /// Throws `UsageError` if it cannot be one.
  Operand(const Argument& argument, c10::TypePtr type);
  explicit Operand(c10::IValue literal) : literal_(std::move(literal)) {}

  c10::IValue get(const Frame& frame) const;
  /// Unless it depends on the run.
  const std::optional<c10::IValue>& literal() const { return literal_; }

 private:
  c10::IValue list_of(const Frame& frame) const;

  c10::TypePtr type_;  ///< Never an optional one.
  Argument::Kind kind_ = Argument::Kind::none;
  std::optional<c10::IValue> literal_;
  ValueId value_ = 0;
  std::vector<Operand> items_;
};

c10::IValue to_ivalue(const Number& number);
Number to_number(const c10::IValue& value);

/// What `forward` returns for an output that may be a number or None.
at::Tensor as_output(const c10::IValue& value);

}  // namespace tessera::exported
