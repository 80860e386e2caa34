#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "engine/config/key.h"
#include "tests/config/documents.h"

namespace tessera::config {
namespace {

using Schema = nlohmann::ordered_json;

Schema of_type(const char* type) { return {{"type", type}}; }
Schema list_schema(const Schema& item) { return {{"type", "array"}, {"items", item}}; }
Schema definition(const std::string& name) { return {{"$ref", "#/definitions/" + name}}; }

Schema bounded(const char* type, const Key& key) {
  Schema schema = of_type(type);
  if (key.lower) schema[key.lower->inclusive ? "minimum" : "exclusiveMinimum"] = key.lower->value;
  if (key.upper) schema[key.upper->inclusive ? "maximum" : "exclusiveMaximum"] = key.upper->value;
  return schema;
}

/// JSON Schema's patterns have no switch for case.
std::string any_case_pattern(const std::vector<std::string>& words) {
  std::string pattern;
  for (const char c : lower_case(join(words, "|"))) {
    const auto upper = static_cast<char>(std::toupper(c));
    pattern += upper != c ? std::string{'[', c, upper, ']'} : c == '.' ? "\\." : std::string{c};
  }
  return "^(" + pattern + ")$";
}

Schema words_schema(const std::vector<std::string>& words, bool any_case) {
  if (!any_case) return {{"enum", words}};
  return {{"type", "string"}, {"pattern", any_case_pattern(words)}};
}

Schema integer_schema(const Key& key) {
  Schema schema = bounded("integer", key);
  for (const Choice& choice : key.choices) schema["enum"].push_back(std::stoi(choice.name));
  return schema;
}

Schema text_schema(const Key& key) {
  std::vector<std::string> words;
  for (const Choice& choice : key.choices) {
    words.push_back(choice.name);
    words.insert(words.end(), choice.spellings.begin(), choice.spellings.end());
  }
  return words.empty() ? of_type("string") : words_schema(words, key.any_case);
}

Schema key_schema(const Key& key);

Schema section_schema(const Key& section) {
  Schema schema = of_type("object");
  for (const Key& key : section.children) {
    for (const std::string& name : key.spellings()) schema["properties"][name] = key_schema(key);
    if (key.required) schema["required"].push_back(key.name);
  }
  if (section.unknown == Unknown::error) schema["additionalProperties"] = false;
  return schema;
}

Schema algorithm_schema(const Key& key) {
  Schema schema = section_schema(key);
  for (const Key& variant : key.variants) {
    if (!variant.honoured()) continue;
    schema["properties"]["type"]["examples"].push_back(variant.name);
    Schema rule;
    rule["if"]["properties"]["type"] = words_schema({variant.name}, key.any_case);
    rule["if"]["required"].push_back("type");
    rule["then"]["properties"]["params"] = key_schema(variant);
    schema["allOf"].push_back(rule);
  }
  return schema;
}

/// The shapes that a value may have, besides "auto" and null; none if it may be anything.
std::vector<Schema> shapes(const Key& key) {
  switch (key.type) {
    case Type::flag:
      return {of_type("boolean")};
    case Type::integer:
      if (!key.word.empty()) return {integer_schema(key), words_schema({key.word}, false)};
      return {integer_schema(key)};
    case Type::number:
      return {bounded("number", key)};
    case Type::text:
      return {text_schema(key)};
    case Type::per_group:
      return {bounded("number", key), list_schema(bounded("number", key))};
    case Type::pair: {
      Schema pair = list_schema(bounded("number", key));
      pair["minItems"] = pair["maxItems"] = 2;
      return {pair};
    }
    case Type::integers:
      return {list_schema(bounded("integer", key))};
    case Type::texts:
      return {text_schema(key), list_schema(text_schema(key))};
    case Type::section:
      if (key.name == "zero_optimization") return {section_schema(key), of_type("boolean")};
      return {section_schema(key)};
    case Type::sections:
      return {list_schema(section_schema(key))};
    case Type::named:
      return {Schema{{"type", "object"}, {"additionalProperties", section_schema(key)}}};
    case Type::algorithm:
      return {definition(key.name)};
    default:
      return {};
  }
}

Schema key_schema(const Key& key) {
  Schema schema = Schema::object();
  if (!key.help.empty()) schema["description"] = key.help;
  if (key.effect == Effect::idle && key.children.empty()) schema["description"] = "No effect.";
  if (key.effect == Effect::unsupported) schema["description"] = "Refused if on: " + key.help + '.';
  if (!key.fallback.is_null()) schema["default"] = Schema::parse(to_json(key.fallback));
  for (const Schema& shape : shapes(key)) schema["anyOf"].push_back(shape);
  if (schema.contains("anyOf")) schema["anyOf"].push_back(definition("unset"));
  return schema;
}

/// One line for each key, so that a change to a declaration is a small change here.
std::string laid_out(const Schema& schema, const std::string& indent, bool lists_keys = false) {
  std::string flat = schema.dump();
  if (!lists_keys && flat.find("\"properties\"") == std::string::npos) return flat;
  std::vector<std::string> lines;
  for (const auto& item : schema.items()) {
    lines.push_back(indent + ' ' + (schema.is_object() ? Schema(item.key()).dump() + ": " : "") +
                    laid_out(item.value(), indent + ' ', item.key() == "properties"));
  }
  return flat.front() + ('\n' + join(lines, ",\n") + '\n' + indent) + flat.back();
}

}  // namespace

std::string json_schema() {
  Schema schema = {
      {"$schema", "http://json-schema.org/draft-07/schema#"},
      {"title", "tessera config"},
      {"$comment", "Generated from the declarations in engine/config; see config.md."}};
  schema.update(section_schema(root_key()));
  schema["definitions"]["unset"]["enum"] = Schema::array({"auto", nullptr});
  for (const Key& key : root_key().children) {
    if (key.type == Type::algorithm) schema["definitions"][key.name] = algorithm_schema(key);
  }
  return laid_out(schema, "") + '\n';
}

}  // namespace tessera::config
