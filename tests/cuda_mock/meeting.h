#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace mock {

using Word = std::array<int64_t, 2>;

/// Waits for the `size` processes of this machine that come with the same `name`, and returns each
/// one's word. Returns none if one of them leaves, or stays away for two minutes. Call it without
/// the Lock.
std::vector<Word> meet(const std::string& name, int size, int rank, Word own);

}  // namespace mock
