#include "engine/checkpoint/archive.h"

#include <torch/csrc/jit/api/module.h>

#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

// An archive shows its contents only by way of a file. An explicit instantiation may name the
// private member that holds them.
torch::jit::Module OutputArchive::*contents(const OutputArchive* /*which*/);
torch::jit::Module InputArchive::*contents(const InputArchive* /*which*/);
template <class Archive, torch::jit::Module Archive::*kMember>
struct RevealContents {
  friend torch::jit::Module Archive::*contents(const Archive* /*which*/) { return kMember; }
};
template struct RevealContents<OutputArchive, &OutputArchive::module_>;
template struct RevealContents<InputArchive, &InputArchive::module_>;

Json encode(const c10::IValue& value, const std::string& path, const PutTensor& put);

Json encode_object(const c10::ivalue::Object& object, const std::string& path,
                   const PutTensor& put) {
  Json tree = Json::object();
  for (size_t slot = 0; slot < object.type()->numAttributes(); ++slot) {
    const std::string& key = object.type()->getAttributeName(slot);
    tree[key] = encode(object.getSlot(slot), c10::str(path, "/", key), put);
  }
  return tree;
}

Json encode(const c10::IValue& value, const std::string& path, const PutTensor& put) {
  if (value.isNone()) return nullptr;
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isString()) return value.toStringRef();
  if (value.isDouble()) return {{"double", from_double(value.toDouble())}};
  if (value.isTensor()) {
    return {{"tensor", value.toTensor().defined() ? put(value.toTensor()) : Json()}};
  }
  if (value.isModule()) return {{"archive", encode_object(value.toObjectRef(), path, put)}};
  if (!value.isTuple() && !value.isList()) {
    throw UsageError("the optimizer saves " + path + " as a " + value.tagKind() +
                     "; save tensors, numbers, strings, lists, tuples and archives only");
  }
  Json elements = Json::array();
  for (const c10::IValue& each :
       value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
    elements.push_back(encode(each, c10::str(path, "/", elements.size()), put));
  }
  if (value.isTuple()) return {{"tuple", elements}};
  return {{"list", elements}, {"of", value.toList().elementType()->str()}};
}

c10::TypePtr type_named(const std::string& name) {
  for (const c10::TypePtr& type : std::initializer_list<c10::TypePtr>{
           c10::IntType::get(), c10::FloatType::get(), c10::BoolType::get(), c10::StringType::get(),
           c10::TensorType::get()}) {
    if (type->str() == name) return type;
  }
  return c10::AnyType::get();
}

c10::IValue decode(const Json& node, const GetTensor& get) {
  if (node.is_null()) return {};
  if (node.is_boolean()) return node.get<bool>();
  if (node.is_number_integer()) return node.get<int64_t>();
  if (node.is_string()) return node.get<std::string>();
  if (node.contains("double")) return to_double(node["double"]);
  if (node.contains("tensor")) return node["tensor"].is_null() ? at::Tensor() : get(node["tensor"]);
  std::vector<c10::IValue> elements;
  for (const Json& each : node.at(node.contains("tuple") ? "tuple" : "list")) {
    elements.push_back(decode(each, get));
  }
  if (node.contains("tuple")) return c10::ivalue::Tuple::create(std::move(elements));
  c10::impl::GenericList list(type_named(node.at("of")));
  for (const c10::IValue& each : elements) list.push_back(each);
  return list;
}

void fill_archive(OutputArchive& archive, const Json& tree, const GetTensor& get) {
  for (const auto& [key, node] : members_of(tree)) {
    if (!node.contains("archive")) {
      archive.write(key, decode(node, get));
      continue;
    }
    OutputArchive nested(archive.compilation_unit());
    fill_archive(nested, node["archive"], get);
    archive.write(key, nested);
  }
}

}  // namespace

Json to_tree(const OutputArchive& archive, const PutTensor& put) {
  return encode_object(*(archive.*contents(&archive))._ivalue(), "", put);
}

void from_tree(const Json& tree, const GetTensor& get, InputArchive& archive) {
  OutputArchive built;
  fill_archive(built, tree, get);
  archive.*contents(&archive) = built.*contents(&built);
}

void for_each_tensor(Json& tree, const std::function<void(Json&)>& visit) {
  for (Json& node : tree) {
    if (node.contains("tensor") && !node["tensor"].is_null()) visit(node["tensor"]);
    for (const char* kind : {"archive", "tuple", "list"}) {
      if (node.contains(kind)) for_each_tensor(node[kind], visit);
    }
  }
}

}  // namespace tessera::checkpoints
