#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::config {

/// The `count` names of `known` that are nearest to `word` by edit distance, the nearest first.
/// Case is ignored, a swap of neighbours is one edit, and ties keep the order of `known`.
std::vector<std::string> nearest(std::string_view word, std::span<const std::string> known,
                                 size_t count);

}  // namespace tessera::config
