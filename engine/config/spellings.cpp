#include "engine/config/spellings.h"

namespace tessera::config {
namespace {

void expand_zero_flag(Node& root) {
  const Node old = *root.find("zero_optimization");
  const auto enabled = old.to_bool();
  if (!enabled) return;
  Node section = Node::object();
  section.origin = old.origin;
  section.put("stage", {int64_t{*enabled}}).origin = old.origin;
  if (const Node* size = root.find("allgather_size"); size != nullptr && *enabled) {
    section.put("allgather_bucket_size", *size);
    root.erase("allgather_size");
  }
  root.put(old.key, std::move(section));
}

void expand_offload_flag(Node& zero, const OffloadFlag& names) {
  const Cursor old = Cursor(zero)[names.flag];
  if (!old.node().to_bool() || Cursor(zero)[names.section].present()) return;
  if (old.flag()) {
    Node section = Node::object();
    section.origin = old.origin();
    section.put("device", {std::string("cpu")}).origin = old.origin();
    zero.put(names.section, std::move(section));
  }
  zero.erase(names.flag);
}

}  // namespace

Node modernised(Node root) {
  if (root.find("zero_optimization") == nullptr) return root;
  expand_zero_flag(root);
  for (const OffloadFlag& names : kOffloadFlags) {
    expand_offload_flag(*root.find("zero_optimization"), names);
  }
  return root;
}

}  // namespace tessera::config
