#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "integrations/exported/program/input_rules.h"

// What `torch.export` has made of a model, as plain data. Its source is the schema in PyTorch's
// torch/_export/serde/schema.py, of major version 8, which PyTorch 2.10 to 2.13 write.
namespace tessera::exported {

/// Numbers the values of a program and of all its subgraphs. Each is defined once, before any use.
using ValueId = size_t;

struct Graph;

struct Argument {
  enum class Kind : uint8_t {
    none,
    value,
    number,
    complex,  ///< Its two `items` are the parts.
    text,
    device,  ///< Its type is the `text`.
    // In the file's numbering, which is the `number`.
    dtype,
    layout,
    memory_format,
    list,
    graph,
  };

  /// Calls `visit` with the id of each value in it, but for those of a graph.
  void for_each_value(const auto& visit) const {
    if (kind == Kind::value) visit(value);
    for (const Argument& each : items) each.for_each_value(visit);
  }

  Kind kind = Kind::none;
  ValueId value = 0;
  Number number = {};
  std::string text = {};
  std::vector<Argument> items = {};
  std::shared_ptr<Graph> graph = {};
};

/// One call of a module.
struct ModuleCall {
  bool operator==(const ModuleCall&) const = default;

  size_t module = 0;  ///< An index into `Program::modules`.
  std::string key;    ///< Tells it from the module's other calls.
};

struct Node {
  std::string target;                                    ///< Such as "torch.ops.aten.add.Tensor".
  std::vector<std::pair<std::string, Argument>> inputs;  ///< By name, or else by position.
  std::vector<Argument> outputs;
  std::vector<ModuleCall> calls = {};  ///< That it lies in, from the outermost. It may not know.
};

/// It uses only its own values.
struct Graph {
  std::vector<Argument> inputs;
  std::vector<Node> nodes;
  std::vector<Argument> outputs;
};

struct PythonModuleInfo {
  std::string path;
  std::string class_name;  ///< Without its package. Empty for a module that is never called.
};

/// A tensor that the model owns, as an input of the graph.
struct StateInput {
  enum class Kind : uint8_t { parameter, buffer, non_persistent_buffer, constant };

  Kind kind = Kind::parameter;
  std::string name;
  ValueId value = 0;
};

struct Program {
  /// Throws `FileError` for text that is no such program, or one that tessera cannot run.
  static Program parse(const std::filesystem::path& file, const std::string& json);

  Graph graph;
  size_t value_count = 0;
  std::vector<PythonModuleInfo> modules;  ///< The root, and then each after its parent.
  std::vector<StateInput> state;
  std::vector<ValueId> user_inputs;
  InputRules input_rules;
  /// By output of the graph: the input that it replaces, or nothing for one of `forward`'s own.
  std::vector<std::optional<ValueId>> mutated;
  /// The sizes of `forward`'s first output, with -1 for a dynamic one.
  std::vector<int64_t> first_output_sizes;
  /// A line of Python that calls a custom `torch.autograd.Function`, if there is one.
  std::optional<std::string> custom_function;
};

/// Where a tensor lies in the archive. Its sizes and strides are not negative.
struct Payload {
  std::string record;
  int dtype = 0;  ///< In the file's numbering.
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;  ///< In elements, as is `extent`.
  int64_t extent = 0;  ///< From its first element to its last.
  bool requires_grad = false;
  std::string device;  ///< The type of the one that it was on.
  bool is_parameter = false;
  bool is_in_state_dict = false;
};

/// By name. Throws `FileError` for a tensor that is pickled, not dense or on the meta device.
std::map<std::string, Payload> parse_payloads(const std::filesystem::path& file,
                                              const std::string& json);

}  // namespace tessera::exported
