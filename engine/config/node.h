#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tessera/config.h"

namespace tessera::config {

inline constexpr size_t kMaxBytes = 1 << 20;
inline constexpr size_t kMaxValues = 20'000;
inline constexpr size_t kMaxDepth = 32;

/// Where a value was written. Empty for one that code set.
struct Origin {
  std::shared_ptr<const std::string> file = {};
  int line = 0;
};

/// A JSON value that remembers its origin.
struct Node {
  struct List {};
  struct Object {};

  static Node list(std::vector<Node> items = {}) { return {List{}, std::move(items)}; }
  static Node object() { return {Object{}}; }

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(value);
  }
  bool is_null() const { return is<std::monostate>(); }
  /// "auto", or a list of nothing else.
  bool is_auto() const;

  const Node* find(std::string_view name) const;
  Node* find(std::string_view name);
  /// Replaces the member in its place, or appends it.
  Node& put(std::string_view name, Node member);
  void erase(std::string_view name);

  // These also read values as people type them: "16", 5e8, "True", 1 for true.
  std::optional<bool> to_bool() const;
  /// Saturates, since a huge size is a common way to say "no limit".
  std::optional<int64_t> to_integer() const;
  std::optional<double> to_number() const;
  std::optional<std::string> to_text() const;

  std::variant<std::monostate, bool, int64_t, double, std::string, List, Object> value = {};
  std::vector<Node> items = {};  ///< The elements of a list or the members of an object.
  std::string key = {};          ///< Its name, if it is a member.
  Origin origin = {};

  // Set by validation.
  bool is_request = false;  ///< An honoured key was given something other than its default.
  bool is_guess = false;    ///< The default, or null, stands in for "auto" or a refused value.
};

/// A finite number that is all of `text`, or null.
Node parse_number(std::string_view text);

/// Equal as JSON: 1 is 1.0, and members have no order.
bool same(const Node& a, const Node& b);

/// By their keys, for a walk over two objects that `find` would make quadratic.
std::map<std::string_view, const Node*> members_of(const Node& object);

std::string to_json(const Node& node);
/// The value on one short line, for a message.
std::string brief(const Node& node);

std::string join_path(std::string_view parent, std::string_view key);
/// "file:line: path: text", without the parts that are unknown.
std::string locate(const Origin& origin, std::string_view path, std::string_view text);
std::string join(const std::vector<std::string>& parts, std::string_view separator);
std::string lower_case(std::string_view text);

/// A place in a tree, which may be vacant. It must not outlive the tree.
class Cursor {
 public:
  explicit Cursor(const Node& root) : node_(&root), origin_(root.origin) {}

  Cursor operator[](std::string_view key) const;
  std::vector<Cursor> items() const;

  bool present() const { return node_ != nullptr && !node_->is_null(); }
  /// Null where vacant.
  const Node& node() const;
  const std::string& path() const { return path_; }
  /// Where vacant, that of the nearest enclosing section.
  const Origin& origin() const { return origin_; }

  // For validated trees. Where vacant, these give false, 0 and "".
  bool flag() const { return node().to_bool().value_or(false); }
  int64_t integer() const { return node().to_integer().value_or(0); }
  double number() const { return node().to_number().value_or(0); }
  std::string text() const { return node().to_text().value_or(""); }

 private:
  Cursor descend(const Node* child, std::string_view key) const;

  const Node* node_;
  Origin origin_;
  std::string path_;
};

/// The way from the public `Config` to its tree and back.
struct Access {
  static const Node& root(const Config& config) { return *config.root_; }
  static Config wrap(Node root);
  /// Throws for a number that is not finite; `path` is for that message.
  static Node node(const Config::Value& value, std::string_view path);
};

}  // namespace tessera::config
