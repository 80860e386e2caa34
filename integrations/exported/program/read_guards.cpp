#include "integrations/exported/program/read_guards.h"

#include <algorithm>
#include <map>

namespace tessera::exported {
namespace {

using Reading = InputRules::Reading;

/// Guards name the inputs as Python's `forward` does. This finds the leaf for each such path.
class LeafPaths {
 public:
  LeafPaths(const std::filesystem::path& file, const Json& module)
      : file_(file), tuples_(module.value("treespec_namedtuple_fields", Json::object())) {
    const Json& signature = module.at("module_call_graph").at(0).at("signature");
    const Json parts = nested(text_of(signature.at("in_spec"))).at(1).at("children_spec");
    const Json& names = signature.at("forward_arg_names");
    size_t next = 0;
    for (const Json& positional : elements(parts.at(0).at("children_spec"))) {
      const std::string& name = text_of(names.at(next++));
      // Those of *args are named args_0, args_1 and so on.
      const size_t split = name.rfind('_');
      add(positional, {{name}, {name.substr(0, split), name.substr(split + 1)}});
    }
    const Json keys = nested(text_of(parts.at(1).at("context")));
    next = 0;
    for (const Json& keyword : elements(parts.at(1).at("children_spec"))) {
      const std::string& name = text_of(keys.at(next++));
      add(keyword, {{name}, {kAnyName, name}});
    }
  }

  /// Its leaf, and what of `variable` follows the path to that.
  std::optional<std::pair<size_t, Variable>> find(const Variable& variable) const {
    if (variable.size() < 2 || variable[0] != "L") return {};
    for (const std::string& first : {variable[1], std::string(kAnyName)}) {
      Variable path{first};
      for (auto rest = variable.begin() + 2;; path.push_back(*rest++)) {
        const auto found = leaves_.find(path);
        if (found != leaves_.end()) return std::pair(found->second, Variable(rest, variable.end()));
        if (rest == variable.end()) break;
      }
    }
    return {};
  }

 private:
  /// For that of **kwargs, which the file does not have.
  static constexpr const char* kAnyName = "**";
  static constexpr size_t kMaxPaths = 256;

  /// The schema holds trees as JSON inside strings.
  Json nested(const std::string& text) const {
    return files::parse_json_object(file_, "{\"v\":" + text + "}").at("v");
  }

  /// The names that a tree gives its children, as a dict or a class does.
  Json keys_of(const Json& tree) const {
    const Json& context = tree.at("context");
    if (!context.is_string())
      return context.is_object() ? context.value("dict_context", Json()) : Json();
    if (tuples_.contains(text_of(context))) return tuples_.at(text_of(context)).at("field_names");
    if (!text_of(context).starts_with('[')) return {};
    const Json keys = nested(text_of(context));
    return !keys.empty() && keys[0].is_array() ? keys[0] : keys;
  }

  void add(const Json& tree, const std::vector<Variable>& paths) {
    if (tree.at("type").is_null()) {
      for (const Variable& path : paths) leaves_.emplace(path, count_);
      leaves_.emplace(Variable{"flat_args", std::to_string(count_)}, count_);  // A strict export's.
      ++count_;
      return;
    }
    const Json keys = keys_of(tree);
    const Json::array_t& children = elements(tree.at("children_spec"));
    for (size_t i = 0; i < children.size(); ++i) {
      std::vector<std::string> names;
      if (keys.is_array() && i < keys.size()) {
        names.push_back(keys[i].is_string() ? text_of(keys[i]) : keys[i].dump());
      }
      if (names.empty() || tree.at("type") == "collections.namedtuple") {
        names.push_back(std::to_string(i));
      }
      std::vector<Variable> longer;
      for (const Variable& path : paths) {
        for (const std::string& name : names) longer.emplace_back(path).push_back(name);
      }
      if (longer.size() > kMaxPaths) throw Refusal{"nests its inputs too deeply", "flatten them"};
      add(children[i], longer);
    }
  }

  const std::filesystem::path& file_;
  Json tuples_;
  std::map<Variable, size_t> leaves_;
  size_t count_ = 0;
};

std::optional<Reading> reading_of(const Leaf& leaf, const Variable& rest, const InputRules& rules) {
  if (!leaf.tensor) {
    return leaf.number && rest.empty() ? std::optional(Reading{.constant = *leaf.number})
                                       : std::nullopt;
  }
  if (rest == Variable{"storage_offset"})
    return Reading{Reading::Kind::storage_offset, *leaf.tensor};
  for (size_t i = 0; i < rules.inputs[*leaf.tensor].sizes.size() && rest.size() == 2; ++i) {
    if (rest[1] != std::to_string(i)) continue;
    if (rest[0] == "size" || rest[0] == "shape")
      return Reading{Reading::Kind::size, *leaf.tensor, i};
    if (rest[0] == "stride") return Reading{Reading::Kind::stride, *leaf.tensor, i};
  }
  return {};
}

}  // namespace

void read_guards(const std::filesystem::path& file, const Json& program,
                 std::span<const Leaf> leaves, InputRules& rules) {
  for (const auto& [symbol, range] : members(program.at("range_constraints"))) {
    InputRules::Bounds& bounds = rules.bounds[symbol];
    if (range.at("min_val").is_number_integer()) bounds.least = range["min_val"].get<int64_t>();
    if (range.at("max_val").is_number_integer()) bounds.most = range["max_val"].get<int64_t>();
  }
  const Json guards = program.value("guards_code", Json::array());
  if (guards.empty()) return;
  const LeafPaths paths(file, program.at("graph_module"));
  for (const Json& guard : elements(guards)) {
    const auto unknown = [&] {
      return Refusal{"has a condition on its inputs that tessera cannot check, " +
                         files::excerpt(text_of(guard)),
                     "export the model with fixed sizes, or with its inputs as plain tensors"};
    };
    std::optional<Expression> condition = Expression::parse(text_of(guard));
    if (!condition) throw unknown();
    for (const Variable& variable : condition->variables()) {
      const auto found = paths.find(variable);
      if (!found || found->first >= leaves.size()) throw unknown();
      const std::optional<Reading> reading = reading_of(leaves[found->first], found->second, rules);
      if (!reading) throw unknown();
      rules.readings[variable] = *reading;
    }
    rules.guards.push_back({text_of(guard), std::move(*condition)});
  }
}

}  // namespace tessera::exported
