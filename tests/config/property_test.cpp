// Seeded random inputs that follow the declarations. TESSERA_FUZZ_ROUNDS asks for a longer run.
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "engine/config/key.h"
#include "tests/config/invariants.h"
#include "tests/config/support.h"

namespace tessera::config {
namespace {

int fuzz_rounds() {
  const char* asked = std::getenv("TESSERA_FUZZ_ROUNDS");
  return asked != nullptr ? std::stoi(asked) : 1000;
}

class Dice {
 public:
  size_t below(size_t count) { return random_() % count; }
  template <class T>
  const T& pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

  nlohmann::json any_json(int depth) {
    switch (below(depth > 0 ? 7 : 5)) {
      case 0:
        return pick<nlohmann::json>({nullptr, true, false});
      case 1:
        return static_cast<int64_t>(random_()) >> below(64);
      case 2:
        return std::ldexp(static_cast<double>(random_()), static_cast<int>(below(2000)) - 1100);
      case 3:
      case 4:
        return any_text();
      case 5:
        return nlohmann::json::array({any_json(depth - 1), any_json(depth - 1)});
      default:
        return any_object(depth - 1);
    }
  }

  nlohmann::json any_object(int depth) {
    auto object = nlohmann::json::object();
    for (size_t i = below(4); i > 0; --i) object[any_text()] = any_json(depth);
    return object;
  }

  /// Declared keys in their places, most of them with values that fit.
  std::string declared_value(const Key& key) {
    if (below(25) == 0) return pick(odd_values_);
    switch (key.type) {
      case Type::section:
        return '{' + declared_members(key) + '}';
      case Type::sections:
        return "[{" + declared_members(key) + "}]";
      case Type::named:
        return "{name: {" + declared_members(key) + "}}";
      case Type::algorithm: {
        const Key& variant = pick(key.variants);
        return "{type: '" + variant.name + "', params: " + declared_value(variant) + '}';
      }
      case Type::text:
      case Type::texts:
        return key.choices.empty() ? "'x'" : "'" + pick(key.choices).name + "'";
      case Type::pair:
      case Type::integers:
        return "[0, 0]";
      default:
        if (!key.choices.empty()) return key.choices.front().name;
        return pick<std::string>({"0", "1", "1", "'auto'"});
    }
  }

  std::string declared_members(const Key& section) {
    std::string text;
    for (const Key& key : section.children) {
      if (key.name.starts_with("train_")) continue;
      if (!key.required && below(key.honoured() ? 4 : 30) != 0) continue;
      text += pick(key.spellings()) + ": " + declared_value(key) + '\n';
    }
    return text;
  }

  std::string declared_config() {
    return "{train_batch_size: 8\n" + declared_members(root_key()) + '}';
  }

  void mutate(std::string& text) {
    const size_t at = below(text.size() + 1);
    const std::string piece = text.substr(below(text.size() + 1), below(20));
    text.replace(at, below(3),
                 pick<std::string>({"", piece, pick(pieces_), pick(odd_values_),
                                    std::string(1, static_cast<char>(random_()))}));
  }

 private:
  std::string any_text() {
    std::string text;
    for (size_t i = below(4); i > 0; --i) text += pick(pieces_);
    return text;
  }

  std::mt19937_64 random_{1};
  const std::vector<std::string> pieces_ = {"{",
                                            "}",
                                            "[",
                                            "]",
                                            ",",
                                            ":",
                                            "\"",
                                            "'''",
                                            "\\",
                                            "\\u",
                                            "#",
                                            "/*",
                                            "//",
                                            "\n",
                                            "\r",
                                            " ",
                                            "é",
                                            "😀",
                                            "true",
                                            "1",
                                            ".",
                                            "\x01",
                                            std::string(1, '\0')};
  const std::vector<std::string> odd_values_ = {
      "null", "-1", "0.5",    "1e308",  "-1e308", "9223372036854775807",
      "[]",   "{}", "[1, 2]", "'auto'", "''",     "true"};
};

TEST(Property, AnyJsonSurvivesReadingAndPrinting) {
  Dice dice;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    const nlohmann::json json = dice.any_object(3);
    const std::string text = json.dump(round % 3 - 1, ' ', /*ensure_ascii=*/round % 2 == 0);
    ASSERT_EQ(nlohmann::json::parse(Config::from_string(text).to_json()), json) << text;
  }
}

TEST(Property, DeclaredAndDamagedConfigsKeepEveryPromise) {
  Dice dice;
  std::map<Verdict, int> seen;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    std::string text = dice.declared_config();
    for (int i = 0; i < round % 3; ++i) dice.mutate(text);
    ASSERT_NO_THROW(++seen[exercise(text)]) << text;
  }
  for (const Verdict verdict : {Verdict::unreadable, Verdict::refused, Verdict::accepted}) {
    EXPECT_GT(seen[verdict], fuzz_rounds() / 20) << "the inputs are too one-sided";
  }
}

}  // namespace
}  // namespace tessera::config
