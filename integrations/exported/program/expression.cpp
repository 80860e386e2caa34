#include "integrations/exported/program/expression.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

namespace tessera::exported {
namespace {

constexpr size_t kMaxTokens = 1000;
constexpr int kMaxNesting = 100;

struct NotAnExpression {};

void expect(bool condition) {
  if (!condition) throw NotAnExpression();
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return c == '_' || std::isalpha(static_cast<unsigned char>(c)) != 0; }
bool is_quote(char c) { return c == '\'' || c == '"'; }

size_t length_of_token(std::string_view text) {
  if (is_quote(text[0])) {
    const size_t end = text.find(text[0], 1);
    expect(end != std::string_view::npos);
    return end + 1;
  }
  if (is_digit(text[0])) {
    double ignored = 0;
    return std::from_chars(text.data(), text.data() + text.size(), ignored).ptr - text.data();
  }
  if (is_letter(text[0])) {
    const auto continues = [](char c) { return is_letter(c) || is_digit(c); };
    return std::ranges::find_if_not(text, continues) - text.begin();
  }
  for (const std::string_view pair : {"**", "//", "<<", ">>", "<=", ">=", "==", "!="}) {
    if (text.starts_with(pair)) return 2;
  }
  return 1;
}

struct Infix {
  std::string_view sign;
  std::string_view function;
  int precedence;
};

// Python's, from the loosest.
constexpr int kChoice = 0;
constexpr int kOr = 1;
constexpr int kAnd = 2;
constexpr int kComparison = 3;
constexpr int kSign = 10;
constexpr std::array<Infix, 20> kInfixes = {
    {{"or", "", kOr},           {"and", "", kAnd},         {"==", "eq", kComparison},
     {"!=", "ne", kComparison}, {"<", "lt", kComparison},  {"<=", "le", kComparison},
     {">", "gt", kComparison},  {">=", "ge", kComparison}, {"|", "or_", 4},
     {"^", "xor", 5},           {"&", "and_", 6},          {"<<", "lshift", 7},
     {">>", "rshift", 7},       {"+", "add", 8},           {"-", "sub", 8},
     {"*", "mul", 9},           {"/", "truediv", 9},       {"//", "floordiv", 9},
     {"%", "mod", 9},           {"**", "pow", kSign + 1}}};

}  // namespace

class Expression::Parser {
 public:
  explicit Parser(std::string_view text) {
    while (!text.empty()) {
      const size_t length = length_of_token(text);
      if (std::isspace(static_cast<unsigned char>(text[0])) == 0) {
        tokens_.push_back(text.substr(0, length));
      }
      expect(tokens_.size() <= kMaxTokens);
      text.remove_prefix(length);
    }
  }

  Expression whole() {
    Expression result = expression(kChoice);
    expect(next_ == tokens_.size());
    return result;
  }

 private:
  std::string_view peek() const { return next_ < tokens_.size() ? tokens_[next_] : ""; }
  std::string_view take() {
    expect(next_ < tokens_.size());
    return tokens_[next_++];
  }
  bool accept(std::string_view token) { return peek() == token && !take().empty(); }

  template <class... Operands>
  static std::vector<Expression> list_of(Operands... each) {
    std::vector<Expression> all;
    (all.push_back(std::move(each)), ...);
    return all;
  }

  static Expression call(std::string_view name, std::vector<Expression> operands) {
    Expression made;
    made.kind_ = Kind::call;
    made.function_ = number_function(name, operands.size());
    expect(made.function_ != nullptr);
    made.operands_ = std::move(operands);
    return made;
  }

  static Expression choice(Expression condition, Expression chosen, Expression otherwise) {
    Expression made;
    made.kind_ = Kind::choice;
    made.operands_ = list_of(std::move(condition), std::move(chosen), std::move(otherwise));
    return made;
  }

  static Expression variable(Variable path) {
    Expression made;
    made.kind_ = Kind::variable;
    made.variable_ = std::move(path);
    return made;
  }

  /// As far as its operators bind at least so tightly.
  Expression expression(int least) {
    expect(++nesting_ <= kMaxNesting);
    Expression left = operand();
    for (int last = kChoice;;) {
      const auto* infix = std::ranges::find(kInfixes, peek(), &Infix::sign);
      if (infix == kInfixes.end() || infix->precedence < least) break;
      take();
      // PyTorch writes no chains such as a < b < c.
      expect(std::exchange(last, infix->precedence) != kComparison || last != kComparison);
      Expression right = expression(infix->sign == "**" ? kSign : infix->precedence + 1);
      if (infix->precedence == kOr) {
        left = choice(std::move(left), Expression(true), std::move(right));
      } else if (infix->precedence == kAnd) {
        left = choice(std::move(left), std::move(right), Expression(false));
      } else {
        left = call(infix->function, list_of(std::move(left), std::move(right)));
      }
    }
    if (least == kChoice && accept("if")) {
      Expression condition = expression(kOr);
      expect(accept("else"));
      left = choice(std::move(condition), std::move(left), expression(kChoice));
    }
    --nesting_;
    return left;
  }

  Expression operand() {
    const std::string_view token = take();
    if (token == "not") return call("not", list_of(expression(kComparison)));
    if (token == "-" || token == "+") {
      return call(token == "-" ? "neg" : "pos", list_of(expression(kSign)));
    }
    if (token == "(") {
      Expression inner = expression(kChoice);
      expect(accept(")"));
      return inner;
    }
    if (token == "True" || token == "False") return Expression(token == "True");
    if (is_digit(token[0])) return Expression(number(token));
    if (token == "L") return part_of_the_inputs();
    if (token == "Symbol") return symbol();
    std::string name(token);
    while (accept(".")) name.append(".").append(take());
    if (name == "math.inf") return Expression(double{INFINITY});
    expect(accept("("));
    std::vector<Expression> operands = list_of(expression(kChoice));
    while (accept(",")) operands.push_back(expression(kChoice));
    expect(accept(")"));
    return call(name, std::move(operands));
  }

  static Number number(std::string_view token) {
    const auto read = [&](auto value) -> Number {
      expect(std::from_chars(token.data(), token.data() + token.size(), value).ec == std::errc());
      return value;
    };
    return std::ranges::all_of(token, is_digit) ? read(int64_t{0}) : read(0.0);
  }

  std::string key() {
    const std::string_view token = take();
    return std::string(is_quote(token[0]) ? token.substr(1, token.size() - 2) : token);
  }

  Expression part_of_the_inputs() {
    Variable path{"L"};
    while (peek() == "[" || peek() == ".") {
      const bool is_item = take() == "[";
      path.push_back(key());
      expect(is_item ? accept("]") : !accept("(") || accept(")"));
    }
    return variable(std::move(path));
  }

  /// Such as Symbol('s13', positive=True, integer=True).
  Expression symbol() {
    expect(accept("("));
    Expression made = variable({key()});
    while (take() != ")") continue;
    return made;
  }

  std::vector<std::string_view> tokens_;
  size_t next_ = 0;
  int nesting_ = 0;
};

std::optional<Expression> Expression::parse(std::string_view text) {
  try {
    return Parser(text).whole();
  } catch (const NotAnExpression&) {
    return {};
  }
}

Number Expression::evaluate(const std::function<Number(const Variable&)>& value_of) const {
  if (kind_ == Kind::constant) return constant_;
  if (kind_ == Kind::variable) return value_of(variable_);
  if (kind_ == Kind::choice) {
    return operands_[is_true(operands_[0].evaluate(value_of)) ? 1 : 2].evaluate(value_of);
  }
  std::vector<Number> values;
  values.reserve(operands_.size());
  for (const Expression& each : operands_) values.push_back(each.evaluate(value_of));
  return function_(values);
}

std::vector<Variable> Expression::variables() const {
  if (kind_ == Kind::variable) return {variable_};
  std::vector<Variable> all;
  for (const Expression& each : operands_) {
    std::ranges::move(each.variables(), std::back_inserter(all));
  }
  return all;
}

}  // namespace tessera::exported
