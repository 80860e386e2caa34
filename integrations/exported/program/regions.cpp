#include "integrations/exported/program/regions.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

namespace tessera::exported {
namespace {

const ModuleCall* chosen_call(const Node& node, const std::vector<bool>& chosen) {
  const auto found =
      std::ranges::find_if(node.calls, [&](const ModuleCall& call) { return chosen[call.module]; });
  return found != node.calls.end() ? &*found : nullptr;
}

/// Nodes that export has added, such as for sizes, belong to no module.
size_t end_of_call(const std::vector<Node>& nodes, size_t begin, const ModuleCall& call) {
  size_t end = begin + 1;
  for (size_t i = end; i < nodes.size(); ++i) {
    if (nodes[i].calls.empty()) continue;
    if (std::ranges::count(nodes[i].calls, call) == 0) break;
    end = i + 1;
  }
  return end;
}

Argument value_argument(ValueId value) { return {.kind = Argument::Kind::value, .value = value}; }

Node fold(std::span<Node> nodes, const ModuleCall& call, const auto& is_used_later) {
  const auto region = std::make_shared<Graph>();
  Node folded{std::string(kRecompute), {}, {}, {call}};
  folded.inputs.emplace_back("", Argument{.kind = Argument::Kind::graph, .graph = region});
  std::set<ValueId> known;
  for (Node& node : nodes) {
    for (const auto& input : node.inputs) {
      input.second.for_each_value([&](ValueId value) {
        if (!known.insert(value).second) return;
        folded.inputs.emplace_back("", region->inputs.emplace_back(value_argument(value)));
      });
    }
    for (const Argument& output : node.outputs) {
      output.for_each_value([&](ValueId value) {
        known.insert(value);
        if (is_used_later(value)) region->outputs.push_back(value_argument(value));
      });
    }
    region->nodes.push_back(std::move(node));
  }
  folded.outputs = region->outputs;
  return folded;
}

}  // namespace

void fold_calls(Graph& graph, const std::vector<bool>& chosen) {
  std::vector<Node> nodes = std::move(graph.nodes);
  graph.nodes.clear();
  std::map<ValueId, size_t> last_uses;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const auto& input : nodes[i].inputs) {
      input.second.for_each_value([&](ValueId value) { last_uses[value] = i; });
    }
  }
  for (const Argument& output : graph.outputs) {
    output.for_each_value([&](ValueId value) { last_uses[value] = nodes.size(); });
  }
  for (size_t begin = 0, end = 0; begin < nodes.size(); begin = end) {
    if (const ModuleCall* call = chosen_call(nodes[begin], chosen)) {
      end = end_of_call(nodes, begin, *call);
      const auto is_used_later = [&](ValueId value) { return last_uses[value] >= end; };
      graph.nodes.push_back(
          fold(std::span(nodes).subspan(begin, end - begin), *call, is_used_later));
      continue;
    }
    end = begin + 1;
    for (auto& input : graph.nodes.emplace_back(std::move(nodes[begin])).inputs) {
      if (input.second.graph) fold_calls(*input.second.graph, chosen);
    }
  }
}

}  // namespace tessera::exported
