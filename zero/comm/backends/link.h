#pragma once

#include <functional>
#include <string>
#include <vector>

// What the ways of moving bytes between ranks have in common.
namespace tessera::zero {

/// Collective. Returns every rank's message, in the order of the ranks.
using Share = std::function<std::vector<std::string>(const std::string&)>;

/// Thrown by an exchange that did not end.
struct LinkFailure {
  int peer = 0;
  bool silent = false;  ///< It is still there.
};

}  // namespace tessera::zero
