#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tessera/export.h"

namespace tessera {

namespace config {
struct Node;
struct Access;
}  // namespace config

/// A DeepSpeed config, or a part of one. Copies are cheap and independent.
///
/// A path joins keys with dots, and a number selects an element of a list:
/// "zero_optimization.stage", "optimizer.params.betas.0". Every failure is a `ConfigError`.
/// Reading checks the syntax only; `Engine::initialize` checks keys and values.
class TESSERA_API Config {
 public:
  /// What `set` takes: a bool, a number, a string, or a list of numbers or strings.
  class Value {
   public:
    Value(bool flag) : held_(flag) {}
    Value(std::integral auto number) : held_(static_cast<int64_t>(number)) {}
    Value(std::floating_point auto number) : held_(static_cast<double>(number)) {}
    Value(const char* text) : held_(std::string(text)) {}
    Value(std::string_view text) : held_(std::string(text)) {}
    Value(std::string text) : held_(std::move(text)) {}
    Value(std::initializer_list<Value> list) : held_(std::vector<Value>(list)) {}
    template <class T>
    Value(const std::vector<T>& list) : held_(std::vector<Value>(list.begin(), list.end())) {}

   private:
    friend struct config::Access;
    std::variant<bool, int64_t, double, std::string, std::vector<Value>> held_;
  };

  /// The empty object.
  Config();

  /// Reads JSON or Hjson, in UTF-8. Comments (`#`, `//` and C's block comments), trailing and
  /// missing commas, single quotes and bare keys all work.
  static Config from_file(const std::filesystem::path& path);
  static Config from_string(std::string_view text);
  /// Takes anything whose `dump()` returns JSON text. `nlohmann::json` dumps NaN as null: unset.
  template <class Json>
  static Config from_json(const Json& json) {
    return from_string(json.dump());
  }

  /// Creates missing sections, and replaces the key under any other spelling that it has.
  /// What it adds counts towards the limit on nesting, but not towards those on size.
  Config& set(std::string_view path, const Value& value);
  /// Takes "path=value" as typed on a command line. The value is written as in a config file, but
  /// a string needs no quotes; `null` returns the key to its default.
  Config& assign(std::string_view assignment);
  /// Like `set`, but only where the config says "auto".
  Config& fill_auto(std::string_view path, const Value& value);

  /// Whether `path` has a value other than null.
  bool contains(std::string_view path) const;

  /// `T` is bool, int, int64_t, float, double, std::string, Config (for a section), or a
  /// std::vector of int64_t, double or std::string.
  template <class T>
  T get(std::string_view path) const;
  template <class T>
  T get(std::string_view path, T fallback) const {
    return contains(path) ? get<T>(path) : std::move(fallback);
  }
  std::string get(std::string_view path, const char* fallback) const {
    return get<std::string>(path, fallback);
  }

  /// Indented JSON, with the keys in their order.
  std::string to_json() const;

 private:
  friend struct config::Access;
  std::shared_ptr<const config::Node> root_;
};

}  // namespace tessera
