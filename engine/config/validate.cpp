#include "engine/config/validate.h"

#include <algorithm>

#include "engine/config/key.h"
#include "engine/config/nearest.h"
#include "engine/config/values.h"

namespace tessera::config {
namespace {

/// Listed for one section. More than this means the wrong file rather than typos.
constexpr size_t kMaxUnknownKeys = 20;

bool listed(const std::vector<std::string>& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

/// The first section under `section` that honours a key of this name.
std::optional<std::string> home_of(std::string_view name, const Key& section,
                                   const std::string& path) {
  if (const Key* key = section.child(name); key != nullptr && key->honoured()) {
    return path.empty() ? "the top level" : path;
  }
  for (const Key& child : section.children) {
    if (child.type != Type::section) continue;
    if (auto home = home_of(name, child, join_path(path, child.name))) return home;
  }
  return std::nullopt;
}

std::string unknown_key_text(const Key& section, const std::string& name) {
  std::vector<std::string> known;
  for (const Key& child : section.children) {
    for (std::string& spelling : child.spellings()) known.push_back(std::move(spelling));
  }
  const auto home = home_of(name, root_key(), "");
  return "unknown key; the nearest known one is " + nearest(name, known, 1).at(0) +
         (home ? " (a key of this name belongs in " + *home + ")" : "");
}

std::string misfit_text(const Key& key, const Node& given) {
  const bool swallowed = given.to_text().value_or("").find(',') != std::string::npos;
  return "expected " + key.expectation() + ", but found " + brief(given) +
         (swallowed ? " (a string without quotes runs to the end of its line)" : "");
}

bool switched_off(const Key& section, const Cursor& at) {
  const Cursor enabled = at["enabled"];
  return section.child("enabled") != nullptr &&
         (!enabled.present() || enabled.node().to_bool() == false);
}

Node placed(Node node, const Cursor& at) {
  node.origin = at.origin();
  return node;
}

/// Every function returns null for what is left out of the result.
class Validator {
 public:
  Validator(const ResolveOptions& options, Autos autos, Findings& findings)
      : options_(options), autos_(autos), findings_(findings) {}

  /// `owner` names the optimizer that the section belongs to.
  Node section(const Key& key, const Cursor& at, const std::string& owner) {
    Node out = placed(Node::object(), at);
    if (key.unknown != Unknown::ignored) report_unknown_keys(key, at);
    const bool off = switched_off(key, at);
    for (const Key& child : key.children) {
      const Cursor place = spelled(child, at);
      const bool strict = key.unknown == Unknown::error;
      // Nothing in a section that is off changes the maths, so an "auto" there needs no value.
      Node value = off && child.effect == Effect::maths
                       ? member(child.tuning(), place, strict, owner)
                       : member(child, place, strict, owner);
      if (!value.is_null() || value.is_guess) out.put(child.name, std::move(value));
    }
    return out;
  }

 private:
  void complain(bool fatal, const Cursor& at, const std::string& text) {
    fatal ? findings_.error(at, text) : findings_.warning(at, text);
  }

  void report_unknown_keys(const Key& key, const Cursor& at) {
    const bool fatal = key.unknown == Unknown::error;
    size_t unknown = 0;
    for (const Cursor& member : at.items()) {
      if (key.child(member.node().key) != nullptr || ++unknown > kMaxUnknownKeys) continue;
      complain(fatal, member, unknown_key_text(key, member.node().key));
    }
    if (unknown <= kMaxUnknownKeys) return;
    complain(fatal, at,
             std::to_string(unknown) + " keys are unknown, and only the first " +
                 std::to_string(kMaxUnknownKeys) + " are listed; is this a DeepSpeed config?");
  }

  /// The key under the first of its spellings that `parent` uses.
  Cursor spelled(const Key& key, const Cursor& parent) {
    Cursor found = parent[key.name];
    for (const std::string& old_name : key.old_names) {
      const Cursor old = parent[old_name];
      if (!old.present()) continue;
      if (!found.present()) {
        found = old;
        continue;
      }
      // DeepSpeed takes both spellings of a section or of a key that it ignores, and no others.
      const bool tolerated = key.type == Type::section || old_name == "thread_count";
      complain(!tolerated, old, "repeats " + found.path() + " under another name; remove it");
    }
    return found;
  }

  Node member(const Key& key, const Cursor& at, bool in_strict, const std::string& owner) {
    if (key.type == Type::algorithm && gives_way(key, at, owner)) return {};
    if (!at.present()) {
      if (key.required) findings_.error(at, "is missing; it takes " + key.expectation());
      return unset(key, at);
    }
    if (at.node().is_auto() && !key.takes_auto()) {
      if (key.effect == Effect::maths) report_auto(at);
      return autos_ == Autos::stand ? at.node() : guess(key, at);
    }
    Node value = given(key, at, owner);
    if (!value.is_null() || key.type == Type::algorithm) return value;
    // DeepSpeed lets nonsense pass in a loose section, and so do we where it has no effect.
    const bool matters = key.honoured() || key.effect == Effect::unsupported;
    complain((in_strict || matters) && !key.forgiving, at, misfit_text(key, at.node()));
    return guess(key, at);
  }

  Node guess(const Key& key, const Cursor& at) {
    Node value = unset(key, at);
    value.is_guess = true;
    return value;
  }

  Node unset(const Key& key, const Cursor& at) {
    if (!key.honoured()) return {};
    Node value = key.type == Type::section ? section(key, Cursor(placed(Node::object(), at)), "")
                                           : canonical_value(key, key.fallback).value_or(Node{});
    return placed(std::move(value), at);
  }

  Node given(const Key& key, const Cursor& at, const std::string& owner) {
    const bool object = at.node().is<Node::Object>();
    switch (key.type) {
      case Type::section:
        return object ? section(key, at, owner) : Node{};
      case Type::sections:
        return at.node().is<Node::List>() ? entries(key, at) : Node{};
      case Type::named:
        return object ? entries(key, at) : Node{};
      case Type::algorithm:
        if (!object) findings_.error(at, misfit_text(key, at.node()));
        return object ? algorithm(key, at) : Node{};
      default:
        return plain(key, at);
    }
  }

  Node plain(const Key& key, const Cursor& at) {
    auto value = canonical_value(key, at.node());
    if (!value) return {};
    const bool on = switches_on(key, *value);
    value->is_request = on && key.honoured();
    if (on && key.effect == Effect::idle) findings_.idle(at);
    if (on && key.effect == Effect::unsupported) {
      findings_.error(at, "is not supported: " + key.help + "; remove it");
    }
    return placed(*std::move(value), at);
  }

  Node entries(const Key& key, const Cursor& at) {
    Node out = placed({at.node().value}, at);
    for (const Cursor& entry : at.items()) {
      const std::string& name = entry.node().key;
      if (key.type == Type::named && name.empty()) {
        findings_.error(at, "an entry has an empty name; give it one");
      } else if (entry.node().is<Node::Object>()) {
        out.items.emplace_back(section(key, entry, name)).key = name;
      } else if (entry.present()) {
        findings_.error(entry, "expected a section in braces, but found " + brief(entry.node()));
      }
    }
    return out;
  }

  bool gives_way(const Key& key, const Cursor& at, const std::string& owner) {
    const bool optimizer = key.name == "optimizer";
    if (!listed(optimizer ? options_.optimizers_from_code : options_.schedulers_from_code, owner)) {
      return false;
    }
    if (at.present()) findings_.notice(at, "gives way to the " + key.name + " passed in code");
    return true;
  }

  Node algorithm(const Key& key, const Cursor& at) {
    Node out = section(key, at, "");
    const Cursor params = at["params"];
    if (!at["type"].present() && !at.node().items.empty()) {
      findings_.warning(at, "has no type, so it is ignored");
    }
    const Cursor type = Cursor(out)["type"];
    if (!type.present()) return {};
    if (type.node().is_auto()) return out;
    if (params.present() && !params.node().is<Node::Object>()) {
      if (!params.node().is_auto()) findings_.error(params, misfit_text(key, params.node()));
      return params.node().is_auto() && autos_ == Autos::stand ? out : Node{};
    }
    const auto& registered =
        key.name == "optimizer" ? options_.registered_optimizers : options_.registered_schedulers;
    if (listed(registered, type.text())) {
      report_autos_inside(params);
      if (!params.present()) out.put("params", Node::object());
      return out;
    }
    const Key* variant = built_in(key, at["type"], registered);
    if (variant == nullptr) return {};
    out.find("type")->value = variant->name;
    out.put("params", section(*variant, params, ""));
    return out;
  }

  const Key* built_in(const Key& key, const Cursor& type, std::vector<std::string> known) {
    const std::string remedy =
        "use another type, register one of this name, or pass the " + key.name + " in code";
    for (const Key& variant : key.variants) {
      if (variant.honoured()) known.push_back(variant.name);
      const bool folded = key.any_case && lower_case(type.text()) == lower_case(variant.name);
      if (type.text() != variant.name && !folded) continue;
      if (variant.honoured()) return &variant;
      findings_.error(type, variant.name + " is not supported: " + variant.help + "; " + remedy);
      return nullptr;
    }
    findings_.error(type, "unknown " + key.name + " " + brief(type.node()) +
                              "; the nearest known one is " + nearest(type.text(), known, 1).at(0) +
                              "; " + remedy);
    return nullptr;
  }

  void report_auto(const Cursor& at) {
    if (options_.allow_auto) return;
    findings_.error(at,
                    "is \"auto\", which changes the result; give it a value in the config, or "
                    "with Config::fill_auto");
  }

  void report_autos_inside(const Cursor& at) {
    if (at.node().is_auto()) return report_auto(at);
    for (const Cursor& item : at.items()) report_autos_inside(item);
  }

  const ResolveOptions& options_;
  Autos autos_;
  Findings& findings_;
};

}  // namespace

Node validate(const Node& root, const ResolveOptions& options, Autos autos, Findings& findings) {
  return Validator(options, autos, findings).section(root_key(), Cursor(root), "");
}

Node without_guesses(Node validated) {
  std::erase_if(validated.items, [](const Node& item) { return item.is_guess && item.is_null(); });
  for (Node& item : validated.items) item = without_guesses(std::move(item));
  validated.is_guess = validated.is_request = false;
  return validated;
}

}  // namespace tessera::config
