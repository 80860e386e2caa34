#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "engine/config/node.h"

// What a config may hold that no message, and no file that describes a run, may show.
namespace tessera::config {

/// By the name of a key, or by its path.
inline bool is_secret(std::string_view key) {
  constexpr std::array<std::string_view, 8> kEnds = {"api_key",    "apikey",      "access_key",
                                                     "secret_key", "secret",      "password",
                                                     "auth_token", "access_token"};
  const std::string name = lower_case(key);
  return std::ranges::any_of(kEnds, [&](std::string_view end) { return name.ends_with(end); });
}

/// Leaves out each such key, at any depth.
inline Node without_secrets(Node node) {
  std::erase_if(node.items, [](const Node& item) { return is_secret(item.key); });
  for (Node& item : node.items) item = without_secrets(std::move(item));
  return node;
}

inline Config without_secrets(const Config& config) {
  return Access::wrap(without_secrets(Access::root(config)));
}

}  // namespace tessera::config
