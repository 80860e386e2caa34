#include "engine/config/hjson.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <map>
#include <utility>

#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera::config {
namespace {

constexpr size_t kMostRepeats = 100;
constexpr std::string_view kPunctuation = "{}[],:";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";  // Comes with text copied from web pages.

bool one_of(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }

std::string_view trim(std::string_view text) {
  while (!text.empty() && one_of(text.front(), " \t\r\n")) text.remove_prefix(1);
  while (!text.empty() && one_of(text.back(), " \t\r\n")) text.remove_suffix(1);
  return text;
}

/// What a bare word stands for, unless that is a string.
std::optional<Node> literal(std::string_view word) {
  if (word == "true" || word == "True") return Node{true};
  if (word == "false" || word == "False") return Node{false};
  if (word == "null" || word == "None") return Node{};
  if (word.size() > 1 && word[0] == '0' && one_of(word[1], "0123456789")) return std::nullopt;
  Node number = parse_number(word);
  return number.is_null() ? std::nullopt : std::optional(std::move(number));
}

class Parser {
 public:
  /// Lines are counted if `start` has one.
  Parser(std::string_view text, Origin start, std::string_view path,
         size_t most_values = kMaxValues)
      : rest_(text), here_(std::move(start)), path_(path), most_values_(most_values) {}

  Node document() {
    skip_space();
    if (at("[")) fail("a config is an object in braces, but this is a list");
    if (at("{")) return whole_value();
    Node root = Node::object();
    root.origin = here_;
    depth_ = values_ = 1;
    items(root, "");
    return finish(std::move(root));
  }

  Node whole_value() { return finish(value()); }

 private:
  [[noreturn]] void fail(const std::string& text) {
    problems_.push_back(locate(here_, path_, text));
    if (swallowed_) problems_.push_back(*swallowed_);
    throw ConfigError(join(problems_, "\n"));
  }

  Node finish(Node root) {
    skip_space();
    if (!rest_.empty()) fail("unexpected " + upcoming() + " after the end of the config");
    if (!problems_.empty()) throw ConfigError(join(problems_, "\n"));
    return root;
  }

  bool at(std::string_view text) const { return rest_.starts_with(text); }
  bool at_one_of(std::string_view set) const { return !rest_.empty() && one_of(rest_[0], set); }
  std::string_view line() const { return rest_.substr(0, rest_.find('\n')); }
  std::string upcoming() const {
    return rest_.empty() ? "the end of the text" : brief({std::string(trim(line()))});
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    for (const char c : taken) {
      if (c == '\n' && here_.line > 0) ++here_.line;
      column_ = c == '\n' ? 0 : column_ + 1;
    }
    return taken;
  }

  bool skip(std::string_view text) { return at(text) && !take(text.size()).empty(); }

  void skip_space() {
    while (true) {
      if (at("#") || at("//")) {
        take(line().size());
      } else if (at("/*")) {
        const size_t end = rest_.find("*/", 2);
        if (end == std::string_view::npos) fail("this comment is never closed with */");
        take(end + 2);
      } else if (!skip(" ") && !skip("\n") && !skip("\t") && !skip(kNoBreakSpace)) {
        return;
      }
    }
  }

  Node value() {
    if (++values_ > most_values_) {
      fail("a config may hold at most " + std::to_string(most_values_) + " values");
    }
    const Origin start = here_;
    Node node = at("{")            ? container(Node::object(), "}")
                : at("[")          ? container(Node::list(), "]")
                : at("'''")        ? Node{multiline_string()}
                : at_one_of("\"'") ? Node{quoted_string()}
                                   : bare_value();
    node.origin = start;
    return node;
  }

  Node container(Node node, std::string_view closer) {
    if (++depth_ > kMaxDepth) fail(too_deep_text());
    const Origin start = here_;
    const std::string opener(take(1));
    items(node, closer);
    if (!skip(closer)) {
      here_ = start;
      fail("this " + opener + " is never closed with " + std::string(closer));
    }
    --depth_;
    return node;
  }

  /// Reads up to `closer` or the end of the text. Commas are optional.
  void items(Node& parent, std::string_view closer) {
    const std::string parent_path = path_;
    const bool object = parent.is<Node::Object>();
    std::map<std::string, int> first_lines;
    for (skip_space(); !rest_.empty() && !at_one_of(closer); skip_space()) {
      const Origin start = here_;
      const std::string name = object ? key() : std::to_string(parent.items.size());
      path_ = join_path(parent_path, name);
      if (const auto [first, fresh] = first_lines.emplace(name, start.line); !fresh) {
        const std::string where = start.line > 0 ? " on line " + std::to_string(first->second) : "";
        problems_.push_back(locate(start, path_, "is already given" + where + "; keep one"));
        if (problems_.size() == kMostRepeats) fail("keys are repeated too often to list them all");
      }
      Node& item = parent.items.emplace_back(value());
      item.origin = start;
      if (object) item.key = name;
      path_ = parent_path;
      skip_space();
      skip(",");
    }
  }

  /// Also reads the colon, and the space around it.
  std::string key() {
    refuse_curly_quote();
    if (at_one_of(kPunctuation)) fail("expected a key, but found " + upcoming());
    std::string name =
        at_one_of("\"'") ? quoted_string() : std::string(take(rest_.find_first_of("{}[],: \t\n")));
    const Origin start = here_;
    skip_space();
    if (!skip(":")) {
      here_ = start;
      fail("expected a colon after the key " + brief({name}) + ", but found " + upcoming());
    }
    skip_space();
    return name;
  }

  /// A literal ends at punctuation or a comment. Anything else is a string up to the line's end.
  Node bare_value() {
    refuse_curly_quote();
    if (rest_.empty() || at_one_of(kPunctuation)) fail("expected a value, but found " + upcoming());
    const std::string_view word = rest_.substr(0, rest_.find_first_of(",]}#/\n\xC2"));
    const std::string_view after = rest_.substr(word.size());
    const bool ends = after.empty() || one_of(after[0], ",]}#\n") || after.starts_with("//") ||
                      after.starts_with("/*") || after.starts_with(kNoBreakSpace);
    if (auto node = literal(trim(word)); node && ends) {
      take(word.size());
      return *std::move(node);
    }
    Node text{std::string(trim(line()))};
    if (!swallowed_ && line().find_first_of("{}[]") != std::string_view::npos) {
      swallowed_ = locate(here_, path_,
                          "a string without quotes runs to the end of its line, so this one is " +
                              brief(text) + "; quote it, or add the missing comma");
    }
    take(line().size());
    return text;
  }

  void refuse_curly_quote() {
    if (at("\u201C") || at("\u201D") || at("\u2018") || at("\u2019")) {
      fail("found a curly quotation mark; use straight quotes (\")");
    }
  }

  std::string quoted_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!skip(quote)) {
      if (rest_.empty() || at("\n")) fail("this string is not closed on its line");
      if (at("\\u")) {
        unicode_escapes(text);
      } else if (skip("\\")) {
        const size_t which = rest_.empty() ? std::string_view::npos : kEscapes.find(rest_[0]);
        if (which == std::string_view::npos) fail("unknown escape; write a backslash as \\\\");
        text += kEscaped[which];
        take(1);
      } else {
        text += take(1);
      }
    }
    return text;
  }

  void unicode_escapes(std::string& text) {
    std::u16string units;
    while (skip("\\u")) {
      const std::string_view digits = rest_.substr(0, 4);
      uint16_t unit = 0;
      const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
      if (end - digits.data() != 4) fail("\\u needs four hex digits; write a backslash as \\\\");
      units += static_cast<char16_t>(unit);
      take(4);
    }
    const std::optional<std::string> decoded = files::utf16_to_utf8(units);
    if (!decoded) fail("a \\u escape is half of a surrogate pair");
    text += *decoded;
  }

  /// Each line loses its indentation up to the column of the opening quotes.
  std::string multiline_string() {
    const size_t column = column_;
    const size_t end = rest_.find("'''", 3);
    if (end == std::string_view::npos) fail("this string is never closed with '''");
    std::string text;
    size_t indent = std::string_view::npos;
    for (const char c : take(end + 3).substr(3, end - 3)) {
      if (indent > 0 && one_of(c, " \t")) {
        --indent;
        continue;
      }
      const bool opening_line_is_blank = c == '\n' && text.empty() && indent > column;
      if (!opening_line_is_blank) text += c;
      indent = c == '\n' ? column : 0;
    }
    if (text.ends_with('\n')) text.pop_back();
    return text;
  }

  static constexpr std::string_view kEscapes = "\"'\\/bfnrt";
  static constexpr std::string_view kEscaped = "\"'\\/\b\f\n\r\t";

  std::string_view rest_;
  Origin here_;
  size_t column_ = 0;
  std::string path_;
  size_t most_values_;
  size_t depth_ = 0;
  size_t values_ = 0;
  std::vector<std::string> problems_;
  /// The first bare string that took in a bracket: the likely cause of a later syntax error.
  std::optional<std::string> swallowed_;
};

}  // namespace

Node parse_document(std::string_view bytes, const Origin& source) {
  if (bytes.size() > kMaxBytes) {
    throw ConfigError(locate(source, "",
                             "a config may have at most " + std::to_string(kMaxBytes >> 20) +
                                 " MiB; is this the right file?"));
  }
  const std::string text = files::clean_text(std::string(bytes));
  if (const auto cause = files::why_not_text(text)) {
    throw ConfigError(
        locate(source, "", "the config " + *cause + "; " + std::string(files::kSaveAsUtf8)));
  }
  return Parser(text, {source.file, 1}, "").document();
}

Node parse_saved(std::string_view text) { return Parser(text, {}, "", SIZE_MAX).document(); }

Node parse_argument(std::string_view text, std::string_view path) {
  text = trim(text);
  if (!files::is_utf8(text)) {
    throw ConfigError(locate({}, path, "cannot be set to text that is not UTF-8"));
  }
  if (!text.empty() && one_of(text[0], "{[\"'")) return Parser(text, {}, path).whole_value();
  return literal(text).value_or(Node{std::string(text)});
}

std::string too_deep_text() {
  return "a config may nest at most " + std::to_string(kMaxDepth) + " levels deep";
}

}  // namespace tessera::config
