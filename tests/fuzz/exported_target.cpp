#include <algorithm>

#include "integrations/exported/program/program.h"
#include "integrations/exported/program/regions.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

using exported::Argument;
using exported::ValueId;

/// What a `Block` relies on.
void require_order(const exported::Graph& graph, size_t value_count) {
  std::vector<bool> defined(value_count);
  const auto define = [&](const Argument& argument) {
    argument.for_each_value([&](ValueId value) { defined.at(value) = true; });
  };
  const auto use = [&](const Argument& argument) {
    argument.for_each_value([&](ValueId value) { promise(defined.at(value), "it is defined"); });
    if (argument.graph) require_order(*argument.graph, value_count);
  };
  std::ranges::for_each(graph.inputs, define);
  for (const exported::Node& node : graph.nodes) {
    for (const auto& input : node.inputs) use(input.second);
    std::ranges::for_each(node.outputs, define);
  }
  std::ranges::for_each(graph.outputs, use);
}

void check_inputs(const exported::InputRules& rules, int64_t size) {
  std::vector<std::vector<int64_t>> sizes;
  std::vector<exported::InputShape> shapes;
  sizes.reserve(rules.inputs.size());
  for (const exported::InputRules::Input& input : rules.inputs) {
    std::vector<int64_t>& own = sizes.emplace_back();
    passes<UsageError>([&] {
      for (const exported::Expression& each : input.sizes) {
        const exported::Number value = each.evaluate([&](const auto& /*symbol*/) { return size; });
        own.push_back(std::holds_alternative<int64_t>(value) ? std::get<int64_t>(value) : size);
      }
    });
    shapes.push_back({own, own});
  }
  passes<UsageError>([&] { rules.check(shapes); });
}

bool read_program(std::string_view text) {
  exported::Program program;
  if (!passes<FileError>([&] { program = exported::Program::parse("m.pt2", std::string(text)); })) {
    return false;
  }
  require_order(program.graph, program.value_count);
  std::vector<bool> all_but_the_root(program.modules.size(), true);
  all_but_the_root[0] = false;
  exported::fold_calls(program.graph, all_but_the_root);
  require_order(program.graph, program.value_count);
  for (const int64_t size : {int64_t{0}, int64_t{6}, INT64_MAX})
    check_inputs(program.input_rules, size);
  return true;
}

bool read_payloads(std::string_view text) {
  return passes<FileError>([&] {
    for (const auto& [name, payload] : exported::parse_payloads("m.pt2", std::string(text))) {
      promise(payload.offset >= 0 && payload.extent >= 0, "a tensor lies in its record");
    }
  });
}

}  // namespace

bool exported_target(std::string_view input) {
  const std::vector<std::string_view> parts = split(input);
  const bool has_weights = parts.size() == 1 || read_payloads(parts[1]);
  return read_program(parts[0]) && has_weights;
}

}  // namespace tessera::fuzz
