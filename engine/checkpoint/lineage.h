#pragma once

#include <cstdint>
#include <map>
#include <string>

// Note [Whose checkpoint]
// Each engine is a *writer* with a random name, and numbers its saves. Its *lineage* says up to
// which number the saves of each writer are its run's: its own, and those in the lineage of the
// checkpoint that it resumed from. Every manifest records the lineage as of that save. A run
// replaces and prunes only what its lineage covers. So it touches neither another run's checkpoints
// nor, after going back to an earlier one, those that followed it.
namespace tessera::checkpoints {

/// Sixteen hexadecimal digits that no other call returns. No seed has a say in them.
std::string random_name();

struct Lineage {
  /// How many saves `writer` has made. In a manifest, that is the checkpoint's own number.
  int64_t number() const;
  /// Whether the checkpoint with that lineage is this run's.
  bool covers(const Lineage& checkpoint) const;
  /// Makes it so.
  void adopt(const Lineage& checkpoint);
  /// Keeps its own saves, and takes all others from `inherited`.
  void resume(const Lineage& inherited);

  std::string writer = random_name();
  std::map<std::string, int64_t> saves = {};
};

}  // namespace tessera::checkpoints
