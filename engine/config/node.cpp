#include "engine/config/node.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include "engine/files/text.h"

namespace tessera::config {
namespace {

std::string escape(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20) {
      out += {'\\', 'u', '0', '0', kHex[byte / 16], kHex[byte % 16]};
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out;
}

std::string shorten(std::string_view text) { return files::shortened(text, 80); }

std::string scalar_json(const Node& node) {
  if (const auto* flag = std::get_if<bool>(&node.value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<int64_t>(&node.value)) return std::to_string(*integer);
  if (const auto* text = std::get_if<std::string>(&node.value)) return '"' + escape(*text) + '"';
  if (node.is_null()) return "null";
  std::array<char, 32> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), std::get<double>(node.value)).ptr;
  const std::string text(digits.data(), end);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

bool is_container(const Node& node) { return node.is<Node::List>() || node.is<Node::Object>(); }

/// Without `indent`, all goes on one line; so does a list of scalars.
std::string json_text(const Node& node, std::optional<size_t> indent) {
  if (!is_container(node)) return scalar_json(node);
  const bool object = node.is<Node::Object>();
  const bool flat = !indent || node.items.empty() ||
                    (!object && std::none_of(node.items.begin(), node.items.end(), is_container));
  std::vector<std::string> parts;
  parts.reserve(node.items.size());
  for (const Node& item : node.items) {
    parts.push_back((object ? '"' + escape(item.key) + "\": " : "") +
                    json_text(item, flat ? std::nullopt : std::optional(*indent + 2)));
  }
  const std::string line = flat ? "" : '\n' + std::string(*indent, ' ');
  const std::string inside =
      flat ? join(parts, ", ") : line + "  " + join(parts, ',' + line + "  ");
  return (object ? '{' : '[') + inside + line + (object ? '}' : ']');
}

template <class T>
std::optional<T> parse_whole(std::string_view text) {
  T number{};
  const auto result = std::from_chars(text.data(), text.data() + text.size(), number);
  if (result.ec != std::errc() || result.ptr != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace

bool Node::is_auto() const {
  if (!is<List>()) return to_text() == "auto";
  return !items.empty() && std::all_of(items.begin(), items.end(),
                                       [](const Node& item) { return item.to_text() == "auto"; });
}

const Node* Node::find(std::string_view name) const {
  if (!is<Object>()) return nullptr;
  const auto found =
      std::find_if(items.begin(), items.end(), [&](const Node& item) { return item.key == name; });
  return found == items.end() ? nullptr : &*found;
}

Node* Node::find(std::string_view name) {
  return const_cast<Node*>(std::as_const(*this).find(name));
}

Node& Node::put(std::string_view name, Node member) {
  member.key = name;
  if (Node* old = find(name)) return *old = std::move(member);
  return items.emplace_back(std::move(member));
}

void Node::erase(std::string_view name) {
  std::erase_if(items, [&](const Node& item) { return item.key == name; });
}

std::optional<bool> Node::to_bool() const {
  if (is<bool>()) return std::get<bool>(value);
  const std::string word = lower_case(to_text().value_or(""));
  if (word == "true" || word == "yes" || word == "on" || word == "t" || word == "y") return true;
  if (word == "false" || word == "no" || word == "off" || word == "f" || word == "n") return false;
  const auto number = to_number();
  if (number == 0.0 || number == 1.0) return number == 1.0;
  return std::nullopt;
}

std::optional<int64_t> Node::to_integer() const {
  if (is<int64_t>()) return std::get<int64_t>(value);
  if (is<std::string>()) return parse_number(std::get<std::string>(value)).to_integer();
  const auto number = to_number();
  if (!number || *number != std::floor(*number)) return std::nullopt;
  if (*number >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(*number, -0x1p63));
}

std::optional<double> Node::to_number() const {
  if (is<double>()) return std::get<double>(value);
  if (is<int64_t>()) return static_cast<double>(std::get<int64_t>(value));
  if (is<std::string>()) return parse_number(std::get<std::string>(value)).to_number();
  return std::nullopt;
}

std::optional<std::string> Node::to_text() const {
  if (is<std::string>()) return std::get<std::string>(value);
  return std::nullopt;
}

Node parse_number(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  if (const auto integer = parse_whole<int64_t>(text)) return {*integer};
  const auto number = parse_whole<double>(text);
  return number && std::isfinite(*number) ? Node{*number} : Node{};
}

bool same(const Node& a, const Node& b) {
  if (a.is<double>() && b.is<int64_t>()) return a.to_number() == b.to_number();
  if (a.is<int64_t>() && b.is<double>()) return same(b, a);
  if (a.value.index() != b.value.index() || a.items.size() != b.items.size()) return false;
  if (a.is<double>()) return a.to_number() == b.to_number();
  if (!is_container(a)) return scalar_json(a) == scalar_json(b);
  if (a.is<Node::List>()) return std::equal(a.items.begin(), a.items.end(), b.items.begin(), same);
  const auto others = members_of(b);
  return std::all_of(a.items.begin(), a.items.end(), [&](const Node& member) {
    const auto other = others.find(member.key);
    return other != others.end() && same(member, *other->second);
  });
}

std::map<std::string_view, const Node*> members_of(const Node& object) {
  std::map<std::string_view, const Node*> members;
  for (const Node& member : object.items) members.emplace(member.key, &member);
  return members;
}

std::string to_json(const Node& node) { return json_text(node, 0); }

std::string brief(const Node& node) { return shorten(json_text(node, std::nullopt)); }

std::string join_path(std::string_view parent, std::string_view key) {
  return std::string(parent) + (parent.empty() ? "" : ".") + shorten(escape(key));
}

std::string locate(const Origin& origin, std::string_view path, std::string_view text) {
  std::vector<std::string> parts;
  const std::string line = std::to_string(origin.line);
  if (origin.file) parts.push_back(*origin.file + (origin.line > 0 ? ':' + line : ""));
  if (!origin.file && origin.line > 0) parts.push_back("line " + line);
  if (!path.empty()) parts.emplace_back(path);
  parts.emplace_back(text);
  return join(parts, ": ");
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string out;
  for (size_t i = 0; i < parts.size(); ++i) out.append(i > 0 ? separator : "").append(parts[i]);
  return out;
}

std::string lower_case(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return out;
}

const Node& Cursor::node() const {
  static const Node kVacant;
  return node_ != nullptr ? *node_ : kVacant;
}

Cursor Cursor::descend(const Node* child, std::string_view key) const {
  Cursor next = *this;
  next.node_ = child;
  next.path_ = join_path(path_, key);
  if (child != nullptr) next.origin_ = child->origin;
  return next;
}

Cursor Cursor::operator[](std::string_view key) const { return descend(node().find(key), key); }

std::vector<Cursor> Cursor::items() const {
  std::vector<Cursor> out;
  for (const Node& item : node().items) {
    out.push_back(descend(&item, node().is<Node::List>() ? std::to_string(out.size()) : item.key));
  }
  return out;
}

}  // namespace tessera::config
