#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <variant>

// Python's arithmetic, in which an export computes its dynamic sizes.
namespace tessera::exported {

using Number = std::variant<bool, int64_t, double>;

/// Throws `UsageError` where Python would raise, and for an integer past 64 bits.
using NumberFunction = std::function<Number(std::span<const Number>)>;

/// The function that Python's `operator`, `math`, `torch` or `sympy` has under that name, such as
/// "_operator.floordiv". Empty if there is none for so many arguments.
NumberFunction number_function(std::string_view name, size_t arguments);

bool is_true(const Number& number);

}  // namespace tessera::exported
