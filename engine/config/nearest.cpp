#include "engine/config/nearest.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/config/node.h"

namespace tessera::config {
namespace {

/// Longer words are cut, so that a runaway string costs no more than a name.
constexpr size_t kLongestWord = 256;

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> before(b.size() + 1), above(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    before.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> nearest(std::string_view word, std::span<const std::string> known,
                                 size_t count) {
  const std::string folded = lower_case(word.substr(0, kLongestWord));
  std::vector<std::pair<size_t, size_t>> ranking;
  for (const std::string& name : known) {
    ranking.emplace_back(edit_distance(folded, lower_case(name.substr(0, kLongestWord))),
                         ranking.size());
  }
  std::sort(ranking.begin(), ranking.end());
  std::vector<std::string> names(std::min(count, known.size()));
  for (size_t i = 0; i < names.size(); ++i) names[i] = known[ranking[i].second];
  return names;
}

}  // namespace tessera::config
