#include "engine/config/key.h"

#include <algorithm>

namespace tessera::config {
namespace {

std::string range_text(const Key& key) {
  const auto digits = [](const Bound& bound) {
    const Node number{bound.value};
    return brief(number.to_integer() ? Node{*number.to_integer()} : number);
  };
  if (key.lower && key.upper && key.lower->inclusive && key.upper->inclusive) {
    return " from " + digits(*key.lower) + " to " + digits(*key.upper);
  }
  std::string text;
  if (key.lower) text += (key.lower->inclusive ? " of at least " : " above ") + digits(*key.lower);
  if (key.lower && key.upper) text += " and";
  if (key.upper) text += (key.upper->inclusive ? " at most " : " below ") + digits(*key.upper);
  return text;
}

std::string choices_text(const Key& key) {
  std::vector<std::string> names;
  names.reserve(key.choices.size());
  for (const Choice& choice : key.choices) {
    names.push_back(key.type == Type::integer ? choice.name : brief({choice.name}));
  }
  return join(names, ", ");
}

}  // namespace

Key Key::otherwise(const Config::Value& value) const {
  return with(&Key::fallback, Access::node(value, name));
}

bool Key::takes_auto() const { return std::ranges::count(choices, "auto", &Choice::name) > 0; }

std::vector<std::string> Key::spellings() const {
  std::vector<std::string> names = {name};
  names.insert(names.end(), old_names.begin(), old_names.end());
  return names;
}

const Key* Key::child(std::string_view spelling) const {
  const auto found = std::find_if(children.begin(), children.end(), [&](const Key& key) {
    return key.name == spelling || std::count(key.old_names.begin(), key.old_names.end(), spelling);
  });
  return found == children.end() ? nullptr : &*found;
}

std::string Key::expectation() const {
  switch (type) {
    case Type::flag:
      return "true or false";
    case Type::integer:
      if (!choices.empty()) return "one of " + choices_text(*this);
      return "an integer" + range_text(*this) + (word.empty() ? "" : ", or " + brief({word}));
    case Type::number:
      return "a number" + range_text(*this);
    case Type::text:
      return choices.empty() ? "a string" : "one of " + choices_text(*this);
    case Type::per_group:
      return "a number" + range_text(*this) + ", or a list with one for each group";
    case Type::pair:
      return "a list of two numbers" + range_text(*this);
    case Type::integers:
      return "a list of integers" + range_text(*this);
    case Type::texts:
      return choices.empty() ? "a string or a list of strings"
                             : "one or a list of " + choices_text(*this);
    case Type::anything:
      return "anything";
    case Type::sections:
      return "a list of sections";
    default:
      return "a section in braces";
  }
}

namespace declare {

Key key(Type type, const char* name, const char* help) { return {name, type, help}; }
Key flag(const char* name, bool fallback, const char* help) {
  return key(Type::flag, name, help).otherwise(fallback);
}
Key integer(const char* name, const char* help) { return key(Type::integer, name, help); }
Key number(const char* name, const char* help) { return key(Type::number, name, help); }
Key text(const char* name, const char* help) { return key(Type::text, name, help); }
Key section(const char* name, const char* help, std::vector<Key> children) {
  return {name, Type::section, help, std::move(children)};
}

}  // namespace declare
}  // namespace tessera::config
