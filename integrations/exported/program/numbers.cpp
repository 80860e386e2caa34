#include "integrations/exported/program/numbers.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>
#include <string>

#include "tessera/error.h"

namespace tessera::exported {
namespace {

using Wide = __int128_t;

void require(bool condition, const char* cause) {
  if (condition) return;
  throw UsageError(std::string("the exported model's arithmetic on sizes ") + cause +
                   "; give it inputs of the sizes that it was exported for");
}

bool is_real(const Number& number) { return std::holds_alternative<double>(number); }

double to_real(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

/// Truncates.
int64_t to_integer(const Number& number) {
  require(!is_real(number) || std::abs(to_real(number)) < 0x1p63, "overflows");
  return std::visit([](auto value) { return static_cast<int64_t>(value); }, number);
}

Number result(double value) { return value; }
Number result(bool value) { return value; }
Number result(Wide value) {
  require(value >= INT64_MIN && value <= INT64_MAX, "overflows");
  return static_cast<int64_t>(value);
}

/// Calls `operation` with two doubles if either is one, and otherwise with two integers.
template <class Operation>
Number promoted(const Number& a, const Number& b) {
  if (is_real(a) || is_real(b)) return result(Operation()(to_real(a), to_real(b)));
  return result(Operation()(Wide{to_integer(a)}, Wide{to_integer(b)}));
}

/// It has the sign of the divisor.
struct Modulo {
  template <class T>
  T operator()(T a, T b) const {
    require(b != 0, "divides by zero");
    T rest = 0;
    if constexpr (std::is_same_v<T, double>) {
      rest = std::fmod(a, b);
    } else {
      rest = a % b;
    }
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
};

struct FloorDivide {
  Wide operator()(Wide a, Wide b) const { return (a - Modulo()(a, b)) / b; }
  double operator()(double a, double b) const { return std::round((a - Modulo()(a, b)) / b); }
};

Number divide(const Number& a, const Number& b) {
  require(to_real(b) != 0, "divides by zero");
  return to_real(a) / to_real(b);
}

Number power(const Number& a, const Number& b) {
  if (is_real(a) || is_real(b) || to_integer(b) < 0) return std::pow(to_real(a), to_real(b));
  // Past 64 factors, only the parity can matter to a result that fits.
  const int64_t factors = std::min<int64_t>(to_integer(b), 64 + (to_integer(b) % 2));
  Number product = int64_t{1};
  for (int64_t i = 0; i < factors; ++i) product = promoted<std::multiplies<>>(product, a);
  return product;
}

template <class Operation>
Number bitwise(const Number& a, const Number& b) {
  const int64_t bits = Operation()(to_integer(a), to_integer(b));
  const bool logical = std::holds_alternative<bool>(a) && std::holds_alternative<bool>(b);
  return logical ? Number(bits != 0) : Number(bits);
}

template <class Operation>
Number shift(const Number& a, const Number& b) {
  require(to_integer(b) >= 0, "shifts by a negative count");
  return promoted<Operation>(a, power(int64_t{2}, b));
}

template <class Comparison>
Number extreme(const Number& a, const Number& b) {
  const Number& chosen = is_true(promoted<Comparison>(b, a)) ? b : a;
  return is_real(a) || is_real(b) ? Number(to_real(chosen)) : chosen;
}

Number negate(const Number& a) { return promoted<std::minus<>>(int64_t{0}, a); }

Number whole(const Number& a, double (*round)(double)) {
  return to_integer(is_real(a) ? Number(round(to_real(a))) : a);
}

using Names = std::initializer_list<std::string_view>;

struct Unary {
  Names names;
  Number (*function)(const Number&);
};

struct Binary {
  Names names;
  Number (*function)(const Number&, const Number&);
};

const Unary kUnary[] = {
    {{"pos", "Integer"}, [](const Number& a) { return a; }},
    {{"neg"}, &negate},
    {{"abs"}, [](const Number& a) { return to_real(a) < 0 ? negate(a) : a; }},
    {{"not", "sym_not"}, [](const Number& a) { return Number(!is_true(a)); }},
    {{"float", "sym_float"}, [](const Number& a) { return Number(to_real(a)); }},
    {{"int", "sym_int", "trunc"}, [](const Number& a) { return Number(to_integer(a)); }},
    {{"floor"}, [](const Number& a) { return whole(a, std::floor); }},
    {{"ceil"}, [](const Number& a) { return whole(a, std::ceil); }},
    {{"round"}, [](const Number& a) { return whole(a, std::nearbyint); }},
    {{"sqrt", "sym_sqrt", "_sym_sqrt"}, [](const Number& a) { return power(a, 0.5); }}};

const Binary kBinary[] = {{{"add", "Add"}, &promoted<std::plus<>>},
                          {{"sub"}, &promoted<std::minus<>>},
                          {{"mul", "Mul"}, &promoted<std::multiplies<>>},
                          {{"truediv"}, &divide},
                          {{"floordiv", "FloorDiv"}, &promoted<FloorDivide>},
                          {{"mod", "Mod", "PythonMod"}, &promoted<Modulo>},
                          {{"pow", "Pow", "PowByNatural"}, &power},
                          {{"eq"}, &promoted<std::equal_to<>>},
                          {{"ne"}, &promoted<std::not_equal_to<>>},
                          {{"lt"}, &promoted<std::less<>>},
                          {{"le"}, &promoted<std::less_equal<>>},
                          {{"gt"}, &promoted<std::greater<>>},
                          {{"ge"}, &promoted<std::greater_equal<>>},
                          {{"and_"}, &bitwise<std::bit_and<>>},
                          {{"or_"}, &bitwise<std::bit_or<>>},
                          {{"xor"}, &bitwise<std::bit_xor<>>},
                          {{"lshift"}, &shift<std::multiplies<>>},
                          {{"rshift"}, &shift<FloorDivide>},
                          {{"max", "Max", "sym_max"}, &extreme<std::greater<>>},
                          {{"min", "Min", "sym_min"}, &extreme<std::less<>>}};

}  // namespace

bool is_true(const Number& number) { return to_real(number) != 0; }

NumberFunction number_function(std::string_view name, size_t arguments) {
  for (const std::string_view module : {"_operator.", "builtins.", "math.", "torch."}) {
    if (name.starts_with(module)) name.remove_prefix(module.size());
  }
  const auto is_named = [&](const auto& each) { return std::ranges::count(each.names, name) > 0; };
  if (name == "sym_ite" && arguments == 3) {
    return [](std::span<const Number> all) { return is_true(all[0]) ? all[1] : all[2]; };
  }
  if (const auto* unary = std::ranges::find_if(kUnary, is_named);
      unary != std::end(kUnary) && arguments == 1) {
    return [unary](std::span<const Number> all) { return unary->function(all[0]); };
  }
  const auto* binary = std::ranges::find_if(kBinary, is_named);
  if (binary == std::end(kBinary) || arguments < 2) return {};
  return [binary](std::span<const Number> all) {
    return std::accumulate(all.begin() + 1, all.end(), all[0], binary->function);
  };
}

}  // namespace tessera::exported
