#include "integrations/exported/program/input_rules.h"

#include <algorithm>
#include <optional>

#include "engine/files/file.h"
#include "tessera/error.h"

namespace tessera::exported {
namespace {

using Symbols = std::map<std::string, int64_t>;

constexpr const char* kExportAgain = ", or export the model with dynamic_shapes that allow it";

std::string shape_text(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

/// Nothing if it has a symbol that `symbols` lack.
std::optional<int64_t> value_of(const Expression& size, const Symbols& symbols) {
  bool known = true;
  const Number value = size.evaluate([&](const Variable& symbol) -> Number {
    const auto found = symbols.find(symbol.front());
    known &= found != symbols.end();
    return found != symbols.end() ? found->second : 1;
  });
  if (!known || !std::holds_alternative<int64_t>(value)) return {};
  return std::get<int64_t>(value);
}

/// Sets the one symbol of a size such as `2 * s + 1`, which is what a derived `Dim` becomes, to the
/// value that comes nearest to `given`.
void solve(const Expression& size, int64_t given, Symbols& symbols) {
  const std::vector<Variable> variables = size.variables();
  if (variables.size() != 1 || symbols.contains(variables[0].front())) return;
  const std::string& symbol = variables[0].front();
  const auto at = [&](int64_t value) -> __int128_t {
    return value_of(size, {{symbol, value}}).value_or(0);
  };
  const __int128_t slope = at(2) - at(1);
  if (slope <= 0 || at(3) - at(2) != slope) return;
  const __int128_t solution = 1 + ((given - at(1)) / slope);
  symbols[symbol] = static_cast<int64_t>(std::clamp<__int128_t>(solution, 0, INT64_MAX));
}

/// What is wrong with a size, as the end of a sentence.
std::optional<std::string> objection(const InputRules& rules, const Expression& size, int64_t given,
                                     const Symbols& symbols) {
  const std::optional<int64_t> expected = value_of(size, symbols);
  const std::vector<Variable> variables = size.variables();
  if (expected && *expected != given) {
    return "must be " + std::to_string(*expected) + (variables.empty() ? "" : " to fit the rest");
  }
  if (!expected || variables.size() != 1) return {};
  const std::string& symbol = variables[0].front();
  const auto bounds = rules.bounds.find(symbol);
  if (bounds == rules.bounds.end() || !symbols.contains(symbol)) return {};
  const auto limit = [&](int64_t value) {
    return std::to_string(value_of(size, {{symbol, value}}).value_or(value));
  };
  const auto [least, most] = bounds->second;
  if (symbols.at(symbol) > most) return "must be at most " + limit(most);
  // Export assumes 2 or more of every dynamic size, and lets 0 and 1 pass.
  if (symbols.at(symbol) < least && least > 2) return "must be at least " + limit(least);
  return {};
}

void check_sizes(const InputRules& rules, std::span<const InputShape> given) {
  const auto refuse = [&](size_t input, const std::string& need) {
    throw UsageError("the exported model's " + rules.title(input) + " has the shape " +
                     shape_text(given[input].sizes) + ", and " + need + "; change the input" +
                     kExportAgain);
  };
  const auto each_size = [&](const auto& visit) {
    for (size_t input = 0; input < given.size(); ++input) {
      const std::vector<Expression>& sizes = rules.inputs[input].sizes;
      if (sizes.size() != given[input].sizes.size()) {
        refuse(input, "must have " + std::to_string(sizes.size()) + " dimensions");
      }
      for (size_t i = 0; i < sizes.size(); ++i) visit(input, i, sizes[i], given[input].sizes[i]);
    }
  };
  Symbols symbols;
  for (const bool plain : {true, false}) {
    each_size([&](size_t /*input*/, size_t /*dimension*/, const Expression& size, int64_t value) {
      if (size.is_variable() == plain) solve(size, value, symbols);
    });
  }
  each_size([&](size_t input, size_t dimension, const Expression& size, int64_t value) {
    if (const auto need = objection(rules, size, value, symbols)) {
      refuse(input, "its dimension " + std::to_string(dimension) + " " + *need);
    }
  });
}

}  // namespace

std::string InputRules::title(size_t input) const {
  return "input " + std::to_string(input) + " (" + files::excerpt(inputs.at(input).name) + ")";
}

void InputRules::check(std::span<const InputShape> given) const {
  if (given.size() != inputs.size()) {
    std::string names;
    for (const Input& each : inputs)
      names += (names.empty() ? "" : ", ") + files::excerpt(each.name);
    throw UsageError("the exported model takes " + std::to_string(inputs.size()) +
                     " tensors, and got " + std::to_string(given.size()) + "; give it {" + names +
                     "}");
  }
  check_sizes(*this, given);
  const auto read = [&](const Variable& variable) -> Number {
    const auto& [kind, input, dimension, constant] = readings.at(variable);
    if (kind == Reading::Kind::constant) return constant;
    if (kind == Reading::Kind::storage_offset) return given[input].storage_offset;
    return (kind == Reading::Kind::size ? given[input].sizes : given[input].strides)[dimension];
  };
  for (const auto& [text, condition] : guards) {
    if (is_true(condition.evaluate(read))) continue;
    std::string shapes;
    for (size_t input = 0; input < given.size(); ++input) {
      shapes += ", " + title(input) + " is " + shape_text(given[input].sizes);
    }
    throw UsageError("the model was exported for inputs where " +
                     shapes.insert(0, text).append("; change the inputs").append(kExportAgain));
  }
}

}  // namespace tessera::exported
