#include "integrations/exported/program/read_graph.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <utility>

namespace tessera::exported {
namespace {

using Kind = Argument::Kind;
using ModuleIndices = std::map<std::string, size_t>;

Argument number_argument(Number value, Kind kind = Kind::number) {
  return {.kind = kind, .number = value};
}

double real_of(const Json& number) {
  if (number == "Infinity") return INFINITY;
  if (number == "-Infinity") return -INFINITY;
  return number == "NaN" ? NAN : number.get<double>();
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

/// The line of Python that shows a node to lie in a custom function. A strict export says so.
/// Otherwise the stack trace has the frames that are named `forward`, each followed by its line,
/// and one more of them than the calls of modules explain.
std::optional<std::string> custom_function_of(const std::string& target, const Json& metadata) {
  const std::vector<std::string> modules = split(metadata.value("nn_module_stack", ""), ';');
  const auto is_users = [](const std::string& entry) { return !has(entry, ",torch.nn."); };
  int64_t unexplained = -std::max<int64_t>(std::ranges::count_if(modules, is_users), 1);
  std::string call;
  std::string last;
  bool counts = false;
  for (const std::string& line : split(metadata.value("stack_trace", ""), '\n')) {
    if (has(line, "File \"")) {
      counts = line.ends_with(" in forward") && !has(line, "torch/nn/") && !has(line, "torch/_") &&
               !has(line, "torch/utils/") && !has(line, "<eval_with_key>");
    } else if (const size_t start = line.find_first_not_of(' '); start != std::string::npos) {
      if (!has(call, ".apply(")) call = last;
      last = line.substr(start);
      // transformers wraps some functions in modules that belong to no model.
      if (std::exchange(counts, false) && !has(line, "func(*args, **kwargs)")) ++unexplained;
      if (has(line, ".forward(") && !has(line, ".apply(")) --unexplained;
    }
  }
  // One that returns its input leaves only this view.
  if (has(target, "view_as") && has(last, ".apply(")) return last;
  if (unexplained > 0 || has(metadata.value("source_fn_stack", ""), "autograd.Function"))
    return call;
  return {};
}

/// One graph, which has its own names.
class GraphReader {
 public:
  GraphReader(Program& program, const ModuleIndices& modules)
      : program_(program), modules_(modules) {}

  Graph read(const Json& json) {
    Graph graph;
    graph.inputs = arguments(json.at("inputs"), Role::defines);
    for (const Json& each : elements(json.at("nodes"))) graph.nodes.push_back(node(each));
    graph.outputs = arguments(json.at("outputs"), Role::uses);
    return graph;
  }

  const std::map<std::string, ValueId>& values() const { return values_; }

 private:
  enum class Role { uses, defines };

  Node node(const Json& json) {
    Node made{text_of(json.at("target")), {}, {}};
    for (const Json& each : elements(json.at("inputs"))) {
      const auto& [tag, content] = choice_of(each.at("arg"));
      made.inputs.emplace_back(text_of(each.at("name")), argument(tag, content, Role::uses));
    }
    made.outputs = arguments(json.at("outputs"), Role::defines);
    const Json& metadata = json.at("metadata");
    made.calls = calls(metadata.value("nn_module_stack", ""));
    if (!program_.custom_function) {
      program_.custom_function = custom_function_of(made.target, metadata);
    }
    if (has(metadata.value("from_node", ""), "ExportedProgram.module()")) {
      throw Refusal{"has been decomposed or exported twice, which loses detach() and no_grad",
                    "save the result of torch.export.export as it is, without run_decompositions"};
    }
    return made;
  }

  /// From "key,path,class;key,path,class". Export's own passes leave entries that name no module.
  std::vector<ModuleCall> calls(const std::string& stack) {
    std::vector<ModuleCall> all;
    for (const std::string& entry : split(stack, ';')) {
      const std::vector<std::string> fields = split(entry, ',');
      const auto module = fields.size() == 3 ? modules_.find(fields[1]) : modules_.end();
      if (module == modules_.end()) continue;
      program_.modules[module->second].class_name = fields[2].substr(fields[2].rfind('.') + 1);
      all.push_back({module->second, fields[0]});
    }
    return all;
  }

  std::vector<Argument> arguments(const Json& list, Role role) {
    std::vector<Argument> all;
    for (const Json& each : elements(list)) {
      const auto& [tag, content] = choice_of(each);
      all.push_back(argument(tag, content, role));
    }
    return all;
  }

  Argument value(const std::string& name, Role role) {
    if (role == Role::defines && !values_.emplace(name, program_.value_count++).second) {
      throw Refusal{"defines the value " + files::excerpt(name) + " twice"};
    }
    const auto found = values_.find(name);
    if (found == values_.end()) throw Refusal{"uses the unknown value " + files::excerpt(name)};
    return {.kind = Kind::value, .value = found->second};
  }

  Argument argument(const std::string& tag, const Json& content, Role role) {
    if (tag == "as_none") return {};
    if (tag == "as_name") return value(text_of(content), role);
    if (tag == "as_tensor") return value(text_of(content.at("name")), role);
    if (tag == "as_bool") return number_argument(content.get<bool>());
    if (tag == "as_int") return number_argument(integer_of(content));
    if (tag == "as_float") return number_argument(real_of(content));
    if (tag == "as_string") return {.kind = Kind::text, .text = text_of(content)};
    if (tag == "as_device") return {.kind = Kind::device, .text = text_of(content.at("type"))};
    if (tag == "as_scalar_type") return number_argument(int64_t{code_of(content)}, Kind::dtype);
    if (tag == "as_layout") return number_argument(int64_t{code_of(content)}, Kind::layout);
    if (tag == "as_memory_format") {
      return number_argument(int64_t{code_of(content)}, Kind::memory_format);
    }
    if (tag == "as_complex") {
      return {.kind = Kind::complex,
              .items = {number_argument(real_of(content.at("real"))),
                        number_argument(real_of(content.at("imag")))}};
    }
    if (tag == "as_graph" && role == Role::uses) {
      Graph graph = GraphReader(program_, modules_).read(content.at("graph"));
      return {.kind = Kind::graph, .graph = std::make_shared<Graph>(std::move(graph))};
    }
    if (tag == "as_sym_int" || tag == "as_sym_float" || tag == "as_sym_bool" ||
        tag == "as_optional_tensor") {
      const auto& [inner_tag, inner] = choice_of(content);
      return argument(inner_tag, inner, role);
    }
    return list(tag, content, role);
  }

  Argument list(const std::string& tag, const Json& content, Role role) {
    static const std::map<std::string, std::string> kItemTags = {
        {"as_tensors", "as_tensor"},
        {"as_optional_tensors", "as_optional_tensor"},
        {"as_nested_tensors", "as_tensors"},
        {"as_strings", "as_string"},
        {"as_bools", "as_bool"},
        {"as_sym_bools", "as_sym_bool"},
        {"as_ints", "as_int"},
        {"as_sym_ints", "as_sym_int"},
        {"as_floats", "as_float"},
        {"as_sym_floats", "as_sym_float"},
        {"as_int_lists", "as_ints"},
        {"as_float_lists", "as_floats"}};
    const auto item_tag = kItemTags.find(tag);
    if (item_tag == kItemTags.end()) {
      throw Refusal{
          "has an argument of the kind " + files::excerpt(tag),
          "tessera cannot run that, so write this part of the model with ordinary operators"};
    }
    Argument made{.kind = Kind::list};
    for (const Json& each : elements(content)) {
      made.items.push_back(argument(item_tag->second, each, role));
    }
    return made;
  }

  Program& program_;
  const ModuleIndices& modules_;
  std::map<std::string, ValueId> values_;
};

}  // namespace

std::map<std::string, ValueId> read_graph(const Json& graph, Program& program) {
  ModuleIndices modules;
  for (size_t i = 0; i < program.modules.size(); ++i) modules.emplace(program.modules[i].path, i);
  GraphReader reader(program, modules);
  program.graph = reader.read(graph);
  return reader.values();
}

}  // namespace tessera::exported
