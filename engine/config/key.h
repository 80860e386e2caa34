#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/config/node.h"

// One declaration per key. Validation, defaults, suggestions, the reference page and the JSON
// Schema all read these.
namespace tessera::config {

enum class Type {
  flag,
  integer,
  number,
  text,
  per_group,  ///< A number, or a list with one for each parameter group.
  pair,       ///< A list of two numbers.
  integers,
  texts,     ///< A list of strings, for which a lone string may stand.
  anything,  ///< Not looked into.
  feature,   ///< A section that is looked into only to see whether something in it is enabled.
  section,
  sections,   ///< A list of sections.
  named,      ///< Sections under names of the user's choice.
  algorithm,  ///< A section whose "type" picks the declaration of its "params" from `variants`.
};

enum class Effect {
  maths,        ///< Honoured, and "auto" must be filled.
  tuning,       ///< Honoured, and "auto" means the default.
  harmless,     ///< Whatever it says, tessera does what it asks for or has no need to.
  idle,         ///< Anything but its default gets a notice.
  unsupported,  ///< Anything but its default is refused; `help` says why.
};

/// What a key gets that its section does not declare.
enum class Unknown { warning, error, ignored };

struct Bound {
  double value = 0;
  bool inclusive = true;
};

struct Choice {
  std::string name;
  std::vector<std::string> spellings = {};
};

struct Key {
  // Each of these returns a changed copy, so that a declaration is one expression.
  Key otherwise(const Config::Value& value) const;
  Key at_least(double value) const { return with(&Key::lower, Bound{value}); }
  Key above(double value) const { return with(&Key::lower, Bound{value, false}); }
  Key at_most(double value) const { return with(&Key::upper, Bound{value}); }
  Key below(double value) const { return with(&Key::upper, Bound{value, false}); }
  Key among(std::vector<Choice> values) const { return with(&Key::choices, std::move(values)); }
  Key or_word(const char* text) const { return with(&Key::word, text); }
  Key in_any_case() const { return with(&Key::any_case, true); }
  Key also(std::vector<std::string> names) const { return with(&Key::old_names, std::move(names)); }
  Key needed() const { return with(&Key::required, true); }
  Key tuning() const { return with(&Key::effect, Effect::tuning); }
  Key harmless() const { return with(&Key::effect, Effect::harmless); }
  Key idle() const { return with(&Key::effect, Effect::idle); }
  Key unsupported() const { return with(&Key::effect, Effect::unsupported); }
  Key lenient() const { return with(&Key::forgiving, true); }
  Key strict() const { return with(&Key::unknown, Unknown::error); }
  Key open() const { return with(&Key::unknown, Unknown::ignored); }

  template <class Field, class T>
  Key with(Field Key::*field, T&& value) const {
    Key copy = *this;
    copy.*field = std::forward<T>(value);
    return copy;
  }

  bool honoured() const { return effect == Effect::maths || effect == Effect::tuning; }
  /// Whether "auto" is one of its values, and no placeholder.
  bool takes_auto() const;
  /// Its name, then its old names.
  std::vector<std::string> spellings() const;
  /// The child of that name or old name, or null.
  const Key* child(std::string_view spelling) const;
  /// What it takes, in words: "an integer from 0 to 3".
  std::string expectation() const;

  std::string name;
  Type type = Type::anything;
  std::string help = {};
  std::vector<Key> children = {};
  std::vector<Key> variants = {};
  Effect effect = Effect::maths;
  Unknown unknown = Unknown::warning;
  Node fallback = {};
  bool required = false;
  bool forgiving = false;  ///< A value that does not fit gets a warning, and the default.
  std::optional<Bound> lower = {};
  std::optional<Bound> upper = {};
  std::vector<Choice> choices = {};
  std::string word = {};  ///< An integer may be this string instead.
  bool any_case = false;  ///< Of its choices or variants.
  std::vector<std::string> old_names = {};
};

// The vocabulary of declarations. Strings are `const char*` to keep the tables' code small.
namespace declare {
Key key(Type type, const char* name, const char* help = "");
Key flag(const char* name, bool fallback, const char* help = "");
Key integer(const char* name, const char* help = "");
Key number(const char* name, const char* help = "");
Key text(const char* name, const char* help = "");
Key section(const char* name, const char* help, std::vector<Key> children);
}  // namespace declare

/// The top level of a config.
const Key& root_key();
Key optimizer_key();
Key scheduler_key();

}  // namespace tessera::config
