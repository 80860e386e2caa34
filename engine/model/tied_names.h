#pragma once

#include <torch/nn/module.h>

#include <map>
#include <string>

namespace tessera {

/// A module that registers a tied parameter once, so that `parameters()` lists it once, while
/// weight files may hold it under a second name too, or under that alone.
class TiedNames {
 public:
  virtual ~TiedNames() = default;
  /// By the registered name, the second one.
  virtual std::map<std::string, std::string> second_names() const = 0;
};

/// Those of `root` and of all modules in it, as `root.named_parameters()` would spell them.
inline std::map<std::string, std::string> second_names_in(const torch::nn::Module& root) {
  std::map<std::string, std::string> names;
  const auto add = [&](const std::string& prefix, const torch::nn::Module& module) {
    const auto* tied = dynamic_cast<const TiedNames*>(&module);
    if (tied == nullptr) return;
    for (const auto& [first, second] : tied->second_names())
      names[prefix + first] = prefix + second;
  };
  add("", root);
  for (const auto& item : root.named_modules("", /*include_self=*/false)) {
    add(item.key() + ".", *item.value());
  }
  return names;
}

}  // namespace tessera
