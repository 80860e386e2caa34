#include "integrations/exported/program/program.h"

#include <algorithm>
#include <set>

#include "integrations/exported/program/read_graph.h"
#include "integrations/exported/program/read_guards.h"

namespace tessera::exported {
namespace {

constexpr int64_t kSchemaMajor = 8;

Expression size_of(const Json& size) {
  const auto& [tag, content] = choice_of(size);
  if (tag == "as_int") return Expression(integer_of(content));
  const std::string& text = text_of(content.at("expr_str"));
  if (std::optional<Expression> parsed = Expression::parse(text)) return std::move(*parsed);
  throw Refusal{"has an input of the size " + files::excerpt(text) + ", which tessera cannot check",
                "export the model with a plain Dim there"};
}

class ProgramReader {
 public:
  ProgramReader(const std::filesystem::path& file, const Json& json)
      : file_(file), json_(json), module_(json.at("graph_module")) {}

  Program read() {
    read_modules();
    values_ = read_graph(module_.at("graph"), program_);
    const Json& signature = module_.at("signature");
    for (const Json& spec : elements(signature.at("input_specs"))) read_input(spec);
    for (const Argument& each : program_.graph.inputs) {
      each.for_each_value([&](ValueId value) {
        if (fed_.erase(value) == 0) throw Refusal{"has an input that its signature lacks"};
      });
    }
    if (!fed_.empty()) throw Refusal{"has an input that its graph lacks"};
    for (const Json& spec : elements(signature.at("output_specs"))) read_output(spec);
    if (program_.mutated.size() != program_.graph.outputs.size()) {
      throw Refusal{"has other outputs in its signature than in its graph"};
    }
    read_guards(file_, json_, leaves_, program_.input_rules);
    return std::move(program_);
  }

 private:
  void read_modules() {
    program_.modules.emplace_back();
    for (const Json& entry : elements(module_.at("module_call_graph"))) {
      if (text_of(entry.at("fqn")).empty()) continue;
      program_.modules.push_back({dotted_name(text_of(entry.at("fqn"))), ""});
    }
  }

  ValueId feed(const Json& tensor) {
    const std::string& name = text_of(tensor.at("name"));
    const auto found = values_.find(name);
    if (found != values_.end() && fed_.insert(found->second).second) return found->second;
    throw Refusal{"has no single input " + files::excerpt(name)};
  }

  void add_state(StateInput::Kind kind, const Json& name, const Json& tensor) {
    const StateInput& made =
        program_.state.emplace_back(StateInput{kind, dotted_name(text_of(name)), feed(tensor)});
    if (state_.emplace(made.name, made.value).second) return;
    throw Refusal{"has two tensors named " + files::excerpt(made.name)};
  }

  void read_input(const Json& spec) {
    using Kind = StateInput::Kind;
    const auto& [tag, content] = choice_of(spec);
    if (tag == "parameter") {
      add_state(Kind::parameter, content.at("parameter_name"), content.at("arg"));
    } else if (tag == "buffer") {
      add_state(content.at("persistent").get<bool>() ? Kind::buffer : Kind::non_persistent_buffer,
                content.at("buffer_name"), content.at("arg"));
    } else if (tag == "tensor_constant") {
      add_state(Kind::constant, content.at("tensor_constant_name"), content.at("arg"));
    } else if (tag == "constant_input") {
      read_constant(content.at("value"));
    } else if (tag == "user_input" && content.at("arg").contains("as_tensor")) {
      read_tensor_input(content["arg"]["as_tensor"]);
    } else if (tag == "user_input") {
      throw Refusal{"takes a dynamic input that is no tensor", "pass it as a tensor, or fix it"};
    } else {
      throw Refusal{"takes an input of the kind " + files::excerpt(tag),
                    "export the model without script objects and operators that have side effects"};
    }
  }

  void read_constant(const Json& value) {
    const Json& content = choice_of(value).second;
    Leaf& leaf = leaves_.emplace_back();
    if (content.is_number_integer()) leaf.number = content.get<int64_t>();
    if (content.is_number_float()) leaf.number = content.get<double>();
    if (value.contains("as_bool")) leaf.number = content.get<bool>();
  }

  const Json& meta_of(const Json& tensor) const {
    return module_.at("graph").at("tensor_values").at(text_of(tensor.at("name")));
  }

  void read_tensor_input(const Json& tensor) {
    leaves_.push_back({.tensor = program_.user_inputs.size()});
    program_.user_inputs.push_back(feed(tensor));
    InputRules::Input& input = program_.input_rules.inputs.emplace_back();
    input.name = text_of(tensor.at("name"));
    input.dtype = code_of(meta_of(tensor).at("dtype"));
    for (const Json& size : elements(meta_of(tensor).at("sizes"))) {
      input.sizes.push_back(size_of(size));
    }
  }

  void read_output(const Json& spec) {
    const auto& [tag, content] = choice_of(spec);
    if (tag == "user_output") {
      const bool is_first =
          std::ranges::all_of(program_.mutated, &std::optional<ValueId>::has_value);
      if (is_first && content.at("arg").contains("as_tensor")) {
        for (const Json& size : elements(meta_of(content["arg"]["as_tensor"]).at("sizes"))) {
          program_.first_output_sizes.push_back(integer_of(size.value("as_int", Json(-1))));
        }
      }
      program_.mutated.emplace_back();
      return;
    }
    if (!tag.ends_with("_mutation")) {
      throw Refusal{"has an output of the kind " + files::excerpt(tag),
                    "export the model's forward alone, with torch.export.export"};
    }
    const std::string kind = tag.substr(0, tag.rfind('_'));
    const std::string& name = text_of(content.at(kind + "_name"));
    const std::map<std::string, ValueId>& known = kind == "user_input" ? values_ : state_;
    const auto found = known.find(name);
    if (found == known.end() ||
        (kind == "user_input" && std::ranges::count(program_.user_inputs, found->second) == 0)) {
      throw Refusal{"changes the unknown tensor " + files::excerpt(name)};
    }
    program_.mutated.emplace_back(found->second);
  }

  const std::filesystem::path& file_;
  const Json& json_;
  const Json& module_;
  Program program_;
  std::map<std::string, ValueId> values_;
  std::map<std::string, ValueId> state_;
  std::set<ValueId> fed_;
  std::vector<Leaf> leaves_;
};

}  // namespace

Program Program::parse(const std::filesystem::path& file, const std::string& json) {
  return read_json(file, json, [&](const Json& object) {
    if (const int64_t major = integer_of(object.at("schema_version").at("major"));
        major != kSchemaMajor) {
      throw Refusal{"has version " + std::to_string(major) + " of PyTorch's schema, and tessera " +
                        "reads version " + std::to_string(kSchemaMajor),
                    "export the model with PyTorch 2.10 to 2.13"};
    }
    return ProgramReader(file, object).read();
  });
}

}  // namespace tessera::exported
