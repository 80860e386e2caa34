#pragma once

#include <fstream>
#include <set>

#include "tests/engine/harness/reference.h"

// Looking at and changing files that all ranks see.
namespace tessera::testing {

namespace fs = std::filesystem;

inline std::string text_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

/// Lets rank 0 alone change files.
inline void on_rank_0(const std::function<void()>& change) {
  World::from_environment().barrier();
  if (rank() == 0) change();
  World::from_environment().barrier();
}

inline void rewrite(const fs::path& path, const std::string& text) {
  on_rank_0([&] {
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << text;
  });
}

inline std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  World::from_environment().barrier();
  return names;
}

}  // namespace tessera::testing
