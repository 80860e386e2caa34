#include "engine/config/values.h"

#include <algorithm>

namespace tessera::config {
namespace {

template <class T>
std::optional<Node> within_bounds(const Key& key, std::optional<T> value) {
  if (!value) return std::nullopt;
  const auto holds = [](bool beyond, const Bound& bound, double x) {
    return x == bound.value ? bound.inclusive : !beyond;
  };
  const auto x = static_cast<double>(*value);
  if (key.lower && !holds(x < key.lower->value, *key.lower, x)) return std::nullopt;
  if (key.upper && !holds(x > key.upper->value, *key.upper, x)) return std::nullopt;
  return Node{*value};
}

std::optional<Node> chosen_text(const Key& key, const Node& given) {
  const auto text = given.to_text();
  if (!text) return std::nullopt;
  if (key.choices.empty()) return Node{*text};
  const std::string word = key.any_case ? lower_case(*text) : *text;
  for (const auto& [name, spellings] : key.choices) {
    if (word == name || std::count(spellings.begin(), spellings.end(), word)) return Node{name};
  }
  return std::nullopt;
}

std::optional<Node> chosen_integer(const Key& key, const Node& given) {
  if (!key.word.empty() && given.to_text() == key.word) return Node{key.word};
  const std::optional<int64_t> value = given.to_integer();
  if (value && !chosen_text(key, {std::to_string(*value)})) return std::nullopt;
  return within_bounds(key, value);
}

std::optional<Node> as_type(Type type, const Key& key, const Node& given);

std::optional<Node> list_of(Type element, const Key& key, const Node& given) {
  if (!given.is<Node::List>()) return std::nullopt;
  Node list = Node::list();
  for (const Node& item : given.items) {
    auto value = as_type(element, key, item);
    if (!value) return std::nullopt;
    list.items.push_back(*std::move(value));
  }
  return list;
}

std::optional<Node> as_type(Type type, const Key& key, const Node& given) {
  switch (type) {
    case Type::flag:
      return within_bounds(key, given.to_bool());
    case Type::integer:
      return chosen_integer(key, given);
    case Type::number:
      return within_bounds(key, given.to_number());
    case Type::text:
      return chosen_text(key, given);
    case Type::per_group:
      return given.items.empty() ? as_type(Type::number, key, given)
                                 : list_of(Type::number, key, given);
    case Type::pair:
      return given.items.size() == 2 ? list_of(Type::number, key, given) : std::nullopt;
    case Type::integers:
      return list_of(Type::integer, key, given);
    case Type::texts:
      return list_of(Type::text, key, given.is<Node::List>() ? given : Node::list({given}));
    default:
      return given;
  }
}

/// A section without an "enabled" of its own is on if a section inside it is.
bool feature_enabled(const Node& section) {
  if (const Node* enabled = section.find("enabled")) {
    return !enabled->is_null() && enabled->to_bool().value_or(!enabled->is_auto());
  }
  return std::any_of(section.items.begin(), section.items.end(), feature_enabled);
}

}  // namespace

std::optional<Node> canonical_value(const Key& key, const Node& given) {
  return as_type(key.type, key, given);
}

bool switches_on(const Key& key, const Node& value) {
  if (key.type == Type::feature) return value.to_bool().value_or(feature_enabled(value));
  // A degree of parallelism is off at 0 as well as at its default of 1.
  if (key.effect == Effect::unsupported && same(key.fallback, {1.0})) {
    return value.to_number() > 1.0;
  }
  return !same(value, key.fallback);
}

}  // namespace tessera::config
