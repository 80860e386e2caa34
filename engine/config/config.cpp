#include "tessera/config.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <span>
#include <system_error>

#include "engine/config/hjson.h"
#include "engine/config/key.h"
#include "engine/config/spellings.h"
#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera {
namespace config {
namespace {

/// All of a file or a pipe, or one byte more than a config may have.
std::string read_bytes(const std::filesystem::path& path) {
  const std::string refusal = path.string() + ": cannot read the config: ";
  std::string bytes(kMaxBytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(bytes.data(), std::ssize(bytes)) && !file.eof()) {
    throw ConfigError(refusal + std::generic_category().message(errno));
  }
  bytes.resize(file.gcount());
  // Ranks that find a pipe drained must not go on with an empty config.
  if (std::error_code ignored; bytes.empty() && std::filesystem::is_fifo(path, ignored)) {
    throw ConfigError(refusal +
                      "it is a pipe that is empty, or that another process has read; name a file");
  }
  return bytes;
}

std::vector<std::string> split_path(std::string_view path) {
  std::vector<std::string> steps(1);
  for (const char c : path) {
    if (c == '.') {
      steps.emplace_back();
    } else {
      steps.back() += c;
    }
  }
  if (steps.size() > kMaxDepth || std::count(steps.begin(), steps.end(), "") > 0 ||
      !files::is_utf8(path)) {
    throw ConfigError(brief({std::string(path)}) +
                      " is no key path; write one like zero_optimization.stage");
  }
  return steps;
}

/// Follows a path through the declarations, for the sake of old names.
class Spellings {
 public:
  /// Every name of the next step, the current one first.
  std::vector<std::string> next(const std::string& step) {
    key_ = key_ != nullptr ? key_->child(step) : nullptr;
    return key_ != nullptr ? key_->spellings() : std::vector{step};
  }

 private:
  const Key* key_ = &root_key();
};

/// Where `names` lead among the items of `parent`; their count if nowhere.
size_t position(const Node& parent, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    for (size_t i = 0; i < parent.items.size(); ++i) {
      if (name == (parent.is<Node::List>() ? std::to_string(i) : parent.items[i].key)) return i;
    }
  }
  return parent.items.size();
}

Node follow(const Node& root, const std::vector<std::string>& steps) {
  const Node* node = &root;
  Spellings spellings;
  for (const std::string& step : steps) {
    const size_t index = position(*node, spellings.next(step));
    if (index == node->items.size()) return {};
    node = &node->items[index];
  }
  return *node;
}

/// Null if there is nothing.
Node look_up(const Node& root, std::string_view path) {
  const auto steps = split_path(path);
  const Node found = follow(root, steps);
  return found.is_null() ? follow(modernised(root), steps) : found;
}

/// The item that `names` lead to, now under the first of them. It is made if it is missing.
Node& enter(Node& parent, const std::vector<std::string>& names, std::string_view path) {
  if (parent.is_null()) parent.value = (names[0] == "0" ? Node::list() : Node::object()).value;
  const size_t index = position(parent, names);
  const bool missing = index == parent.items.size();
  if (parent.is<Node::Object>()) {
    (missing ? parent.items.emplace_back() : parent.items[index]).key = names[0];
    for (const std::string& old_name : std::span(names).subspan(1)) parent.erase(old_name);
    return *parent.find(names[0]);
  }
  if (!parent.is<Node::List>() || (missing && names[0] != std::to_string(index))) {
    throw ConfigError(locate(parent.origin, path,
                             "cannot be set, since " + brief(parent) + " has no " + names[0]));
  }
  return missing ? parent.items.emplace_back() : parent.items[index];
}

size_t depth_of(const Node& node) {
  size_t depth = node.is<Node::List>() || node.is<Node::Object>() ? 1 : 0;
  for (const Node& item : node.items) depth = std::max(depth, 1 + depth_of(item));
  return depth;
}

Config with_value(const Node& old_root, std::string_view path, Node value) {
  for (const OffloadFlag& names : kOffloadFlags) {
    if (path == join_path("zero_optimization", names.flag) && value.to_bool()) {
      return with_value(old_root, join_path("zero_optimization", names.section) + ".device",
                        {std::string(*value.to_bool() ? "cpu" : "none")});
    }
  }
  const std::vector<std::string> steps = split_path(path);
  if (steps.size() + depth_of(value) > kMaxDepth) {
    throw ConfigError(locate({}, path, too_deep_text()));
  }
  Node root = modernised(old_root);
  Node* node = &root;
  Spellings spellings;
  for (const std::string& step : steps) node = &enter(*node, spellings.next(step), path);
  value.key = node->key;
  *node = std::move(value);
  return Access::wrap(std::move(root));
}

template <class T>
T convert(const Node& node, std::string_view path) {
  const auto expect = [&](const auto& result, const std::string& what) {
    if (result) return *result;
    throw ConfigError(locate(node.origin, path, "expected " + what + ", but found " + brief(node)));
  };
  if constexpr (std::is_same_v<T, bool>) {
    return expect(node.to_bool(), "true or false");
  } else if constexpr (std::is_integral_v<T>) {
    const int64_t integer = expect(node.to_integer(), "an integer");
    return expect(std::in_range<T>(integer) ? std::optional<T>(integer) : std::nullopt,
                  "a smaller integer");
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(expect(node.to_number(), "a number"));
  } else if constexpr (std::is_same_v<T, std::string>) {
    return expect(node.to_text(), "a string");
  } else if constexpr (std::is_same_v<T, Config>) {
    return Access::wrap(expect(node.is<Node::Object>() ? &node : nullptr, "a section"));
  } else {
    T list;
    const auto* items = node.is<Node::List>() ? &node.items : nullptr;
    for (const Node& item : expect(items, "a list")) {
      list.push_back(convert<typename T::value_type>(item, path));
    }
    return list;
  }
}

}  // namespace

Config Access::wrap(Node root) {
  Config config;
  config.root_ = std::make_shared<const Node>(std::move(root));
  return config;
}

Node Access::node(const Config::Value& value, std::string_view path) {
  if (const auto* number = std::get_if<double>(&value.held_); number && !std::isfinite(*number)) {
    throw ConfigError(locate({}, path, "cannot be set to a number that is not finite"));
  }
  return std::visit(
      [&]<class T>(const T& held) {
        if constexpr (std::is_same_v<T, std::vector<Config::Value>>) {
          Node list = Node::list();
          for (const Config::Value& item : held) list.items.push_back(node(item, path));
          return list;
        } else {
          return Node{held};
        }
      },
      value.held_);
}

}  // namespace config

using config::Access;

Config::Config() : root_(std::make_shared<const config::Node>(config::Node::object())) {}

Config Config::from_file(const std::filesystem::path& path) {
  return Access::wrap(config::parse_document(config::read_bytes(path),
                                             {std::make_shared<std::string>(path.string())}));
}

Config Config::from_string(std::string_view text) {
  return Access::wrap(config::parse_document(text, {}));
}

Config& Config::set(std::string_view path, const Value& value) {
  return *this = config::with_value(*root_, path, Access::node(value, path));
}

Config& Config::assign(std::string_view assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos) {
    throw ConfigError(config::brief({std::string(assignment)}) +
                      " sets nothing; write key.path=value");
  }
  std::string_view path = assignment.substr(0, equals);
  while (path.ends_with(' ')) path.remove_suffix(1);
  config::split_path(path);  // Messages about the value name the path.
  return *this = config::with_value(*root_, path,
                                    config::parse_argument(assignment.substr(equals + 1), path));
}

Config& Config::fill_auto(std::string_view path, const Value& value) {
  return config::look_up(*root_, path).is_auto() ? set(path, value) : *this;
}

bool Config::contains(std::string_view path) const {
  return !config::look_up(*root_, path).is_null();
}

template <class T>
T Config::get(std::string_view path) const {
  const config::Node node = config::look_up(*root_, path);
  if (node.is_null()) throw ConfigError(config::locate({root_->origin.file}, path, "is missing"));
  return config::convert<T>(node, path);
}

template bool Config::get(std::string_view) const;
template int Config::get(std::string_view) const;
template int64_t Config::get(std::string_view) const;
template float Config::get(std::string_view) const;
template double Config::get(std::string_view) const;
template std::string Config::get(std::string_view) const;
template Config Config::get(std::string_view) const;
template std::vector<int64_t> Config::get(std::string_view) const;
template std::vector<double> Config::get(std::string_view) const;
template std::vector<std::string> Config::get(std::string_view) const;

std::string Config::to_json() const { return config::to_json(*root_); }

}  // namespace tessera
