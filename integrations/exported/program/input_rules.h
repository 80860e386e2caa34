#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "integrations/exported/program/expression.h"

namespace tessera::exported {

/// How an input lies in memory.
struct InputShape {
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  int64_t storage_offset = 0;
};

/// The inputs for which a program does what its Python code does. Export has followed one way
/// through that code, and these are the conditions under which the code takes it.
struct InputRules {
  struct Input {
    std::string name;
    int dtype = 0;  ///< In the file's numbering.
    std::vector<Expression> sizes;
  };

  struct Bounds {
    int64_t least = 0;
    int64_t most = INT64_MAX;
  };

  /// What a guard reads.
  struct Reading {
    enum class Kind { constant, size, stride, storage_offset };

    Kind kind = Kind::constant;
    size_t input = 0;
    size_t dimension = 0;
    Number constant = {};
  };

  struct Guard {
    std::string text;
    Expression condition;
  };

  /// Throws `UsageError` that names the input, and what it should be.
  void check(std::span<const InputShape> given) const;
  /// Such as "input 0 ('tokens')".
  std::string title(size_t input) const;

  std::vector<Input> inputs;
  std::map<std::string, Bounds> bounds;  ///< By symbol.
  std::vector<Guard> guards;
  std::map<Variable, Reading> readings;  ///< For each variable of the guards.
};

}  // namespace tessera::exported
