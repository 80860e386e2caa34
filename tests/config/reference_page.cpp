#include <algorithm>
#include <utility>

#include "engine/config/key.h"
#include "tests/config/documents.h"

namespace tessera::config {
namespace {

constexpr const char* kIntroduction = R"(# Config reference

<!-- Generated from engine/config/keys.cpp and algorithm_keys.cpp; see config.md. -->

Every key that tessera knows. [config.md](config.md) has the syntax and the policy.

`"auto"` on a key marked † means its default, or for a batch size that it is derived. On any other
key in these tables it must be filled before training. Where a size has no default, tessera picks
one. A section is *strict* if an unknown key in it is an error rather than a warning.
)";

std::string code(const std::string& text) { return '`' + text + '`'; }

bool has_own_table(const Key& key) { return !key.children.empty(); }

std::string row(const Key& key) {
  std::string meaning = key.help;
  for (const std::string& old_name : key.old_names) meaning += " Also " + code(old_name) + '.';
  const std::string fallback = key.fallback.is_null() ? "" : code(brief(key.fallback));
  return "| " + code(key.name) + (key.effect == Effect::tuning ? " †" : "") + " | " +
         key.expectation() + " | " + (key.required ? "required" : fallback) + " | " + meaning +
         " |\n";
}

std::string table(const Key& section) {
  std::string text = "\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n";
  for (const Key& key : section.children) {
    if (key.honoured() && !has_own_table(key)) text += row(key);
  }
  return text;
}

std::string heading(const std::string& title, const Key& key) {
  std::vector<std::string> sentences;
  if (!key.help.empty()) sentences.push_back(key.help);
  if (key.type == Type::sections) sentences.emplace_back("A list of sections.");
  for (const std::string& old_name : key.old_names)
    sentences.push_back("Also " + code(old_name) + '.');
  if (key.any_case) sentences.emplace_back("The case of `type` does not matter.");
  if (key.unknown == Unknown::error) sentences.emplace_back("Strict.");
  return '\n' + title + '\n' + (sentences.empty() ? "" : '\n' + join(sentences, " ") + '\n');
}

class Page {
 public:
  std::string text() {
    std::string page = kIntroduction + ("\n## Top level\n" + table(root_key()));
    page += subsections(root_key(), "");
    page +=
        "\n## Accepted, with a notice\n\nThese have no effect. Those that differ from "
        "DeepSpeed's default are named in one notice.\n" +
        listing(Effect::idle);
    page +=
        "\n## Accepted silently\n\ntessera does what these ask for anyway, or has no need to. Some "
        "are old spellings, or details\nof a feature in the list above.\n" +
        listing(Effect::harmless);
    page += "\n## Refused when switched on\n\n| Key | Why |\n|---|---|\n";
    for (const auto& [place, key] : others_) {
      if (key->effect != Effect::unsupported) continue;
      page += "| " + code(key->name) + (place.empty() ? "" : " in " + place) + " | " + key->help +
              " |\n";
    }
    return page;
  }

 private:
  std::string subsections(const Key& section, const std::string& path) {
    std::string text;
    for (const Key& key : section.children) {
      const std::string own = join_path(path, key.name) + (key.type == Type::named ? ".NAME" : "");
      if (!has_own_table(key)) {
        if (!key.honoured()) others_.emplace_back(path.empty() ? "" : code(path), &key);
      } else if (!key.honoured()) {
        subsections(key, own);
      } else if (section.type == Type::named) {
        text += '\n' + code(key.name) + " here is like the section of that name above.\n";
      } else {
        text += heading("## " + code(own), key) + table(key) + subsections(key, own);
        text += variants(key);
      }
    }
    return text;
  }

  std::string variants(const Key& algorithm) {
    std::string text;
    for (const Key& variant : algorithm.variants) {
      if (!variant.honoured()) {
        others_.emplace_back(code(algorithm.name + ".type"), &variant);
        continue;
      }
      text += heading("### " + code("params") + " of " + variant.name, variant) + table(variant);
      for (const Key& key : variant.children) {
        if (!key.honoured()) note_param(algorithm, variant, key);
      }
    }
    return text;
  }

  /// One that several types share, and none honours, is listed once.
  void note_param(const Key& algorithm, const Key& variant, const Key& key) {
    const auto sharing =
        std::count_if(algorithm.variants.begin(), algorithm.variants.end(), [&](const Key& other) {
          return other.child(key.name) != nullptr && !other.child(key.name)->honoured();
        });
    const bool common =
        sharing > 1 && std::ranges::none_of(algorithm.variants, [&](const Key& other) {
          return other.child(key.name) != nullptr && other.child(key.name)->honoured();
        });
    const std::string place =
        code(algorithm.name + ".params") + (common ? "" : " of " + variant.name);
    const bool listed = std::any_of(others_.begin(), others_.end(), [&](const auto& other) {
      return other.first == place && other.second->name == key.name;
    });
    if (!listed) others_.emplace_back(place, &key);
  }

  std::string listing(Effect effect) const {
    std::vector<std::pair<std::string, std::vector<std::string>>> rows;
    for (const auto& other : others_) {
      if (other.second->effect != effect) continue;
      auto found = std::find_if(rows.begin(), rows.end(),
                                [&](const auto& known) { return known.first == other.first; });
      if (found == rows.end()) found = rows.insert(rows.end(), {other.first, {}});
      found->second.push_back(code(other.second->name));
    }
    std::string text = "\n| Section | Keys |\n|---|---|\n";
    for (const auto& [place, names] : rows) {
      text += "| " + (place.empty() ? "top level" : place) + " | " + join(names, ", ") + " |\n";
    }
    return text;
  }

  /// The keys that are not honoured, each after the section that it is in.
  std::vector<std::pair<std::string, const Key*>> others_;
};

}  // namespace

std::string reference_page() { return Page().text(); }

}  // namespace tessera::config
