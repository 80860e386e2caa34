#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/config/node.h"
#include "tessera/error.h"

// The keys of a Hugging Face config.json, with their types and limits.
namespace tessera::models {

// Far above any real model, and low enough for products to fit 64 bits.
constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxCount = 1 << 24;

template <class T>
using Choice = std::pair<std::string_view, T>;

/// Reads an object's members, where null counts as absent. Each value is written back with its
/// proper type, since `transformers` would refuse an export that says "12" for 12.
class Section {
 public:
  explicit Section(config::Node& node, std::string path = {})
      : node_(node), path_(std::move(path)) {}

  bool mentions(std::string_view key) const { return node_.find(key) != nullptr; }
  bool has(std::string_view key) const { return mentions(key) && !node_.find(key)->is_null(); }
  bool is_filled(std::string_view key) const { return has(key) && !node_.find(key)->items.empty(); }
  config::Node& operator[](std::string_view key) const { return *node_.find(key); }

  Section section(std::string_view key) const {
    if (!(*this)[key].is<config::Node::Object>()) refuse_value(key, "an object");
    return Section((*this)[key], config::join_path(path_, key));
  }

  int64_t integer(std::string_view key, int64_t fallback, int64_t most, int64_t least = 1) const {
    if (!has(key)) return fallback;
    const std::optional<int64_t> value = (*this)[key].to_integer();
    if (!value || *value < least || *value > most) {
      refuse_value(key,
                   "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    }
    return keep(key, *value);
  }

  double above(double bound, std::string_view key, double fallback) const {
    return number(key, fallback, "a number above " + config::brief({bound}),
                  [bound](double x) { return x > bound; });
  }

  double non_negative(std::string_view key, double fallback) const {
    return number(key, fallback, "a number of at least 0", [](double x) { return x >= 0; });
  }

  double fraction(std::string_view key, double fallback) const {
    return number(key, fallback, "a number from 0 to 1", [](double x) { return x >= 0 && x <= 1; });
  }

  bool flag(std::string_view key, bool fallback) const {
    if (!has(key)) return fallback;
    const std::optional<bool> value = (*this)[key].to_bool();
    if (!value) refuse_value(key, "true or false");
    return keep(key, *value);
  }

  template <class T, size_t N>
  T choice(std::string_view key, T fallback, const std::array<Choice<T>, N>& choices,
           const char* advice = "") const {
    if (!has(key)) return fallback;
    std::vector<std::string> names;
    for (const auto& [name, value] : choices) {
      if ((*this)[key].to_text() == name) return value;
      names.emplace_back(name);
    }
    refuse(key, config::brief((*this)[key]) + " is not supported; tessera has " +
                    config::join(names, ", ") + advice);
  }

  void require(std::string_view key) const {
    if (!has(key)) refuse(key, "is missing; take config.json from the model's publisher");
  }

  [[noreturn]] void refuse(std::string_view key, const std::string& text) const {
    const config::Origin& origin = mentions(key) ? (*this)[key].origin : node_.origin;
    throw UsageError(config::locate(origin, config::join_path(path_, key), text));
  }

  [[noreturn]] void refuse_value(std::string_view key, const std::string& expected) const {
    refuse(key, "expected " + expected + ", but found " + config::brief((*this)[key]));
  }

 private:
  template <class T>
  T keep(std::string_view key, T value) const {
    (*this)[key].value = value;
    return value;
  }

  template <class Fits>
  double number(std::string_view key, double fallback, const std::string& what, Fits fits) const {
    if (!has(key)) return fallback;
    const std::optional<double> value = (*this)[key].to_number();
    if (!value || !fits(*value)) refuse_value(key, what);
    return keep(key, *value);
  }

  config::Node& node_;
  std::string path_;
};

}  // namespace tessera::models
