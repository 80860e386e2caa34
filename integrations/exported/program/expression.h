#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "integrations/exported/program/numbers.h"

namespace tessera::exported {

/// What an expression reads: a symbol such as `s13`, or a part of the inputs, such as
/// `L['batch'][0].size()[1]`, whose path is {"L", "batch", "0", "size", "1"}.
using Variable = std::vector<std::string>;

/// A Python expression over numbers. An export states its conditions on the inputs so, and its
/// dynamic sizes as calls of sympy's classes.
class Expression {
 public:
  /// Nothing if it is no such expression, or has more than 1,000 words and signs.
  static std::optional<Expression> parse(std::string_view text);
  explicit Expression(Number constant = int64_t{0}) : constant_(constant) {}

  Number evaluate(const std::function<Number(const Variable&)>& value_of) const;
  /// With repeats.
  std::vector<Variable> variables() const;
  bool is_variable() const { return kind_ == Kind::variable; }

 private:
  class Parser;
  enum class Kind { constant, variable, call, choice };

  Kind kind_ = Kind::constant;
  Number constant_;
  Variable variable_;
  NumberFunction function_;
  /// Of a choice: the condition, the value if it holds, and the value otherwise.
  std::vector<Expression> operands_;
};

}  // namespace tessera::exported
