#include "zero/comm/partition.h"

#include <map>

namespace tessera::zero {

Partition::Partition(const std::vector<int>& labels, int rank) : rank_(rank) {
  std::map<int, int> numbers;
  for (const int label : labels) {
    const auto [number, is_new] = numbers.try_emplace(label, part_count());
    if (is_new) members_.emplace_back();
    std::vector<int>& members = members_[number->second];
    places_.push_back(static_cast<int>(members.size()));
    members.push_back(ranks());
    parts_.push_back(number->second);
  }
}

Partition Partition::within(const Partition& other) const {
  std::vector<int> labels;
  for (const int member : other.members()) labels.push_back(part_of(member));
  return {labels, other.place()};
}

Partition Partition::subdivided(int part_size) const {
  std::vector<int> labels(ranks());
  for (int rank = 0; rank < ranks(); ++rank) {
    labels[rank] = members_of(part_of(rank))[place_of(rank) - place_of(rank) % part_size];
  }
  return {labels, rank_};
}

}  // namespace tessera::zero
