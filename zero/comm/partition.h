#pragma once

#include <span>
#include <vector>

namespace tessera::zero {

/// Some ranks, divided into *parts*, as one of them sees it. Parts are numbered in the order of
/// their first ranks, and a rank's *place* counts the lower ranks of its part.
class Partition {
 public:
  /// Of one rank.
  Partition() : Partition({0}, 0) {}
  /// Ranks with the same label form a part.
  Partition(const std::vector<int>& labels, int rank);

  /// The one whose parts are the ranks that have the same place in this one.
  Partition across() const { return {places_, rank_}; }
  /// How this one divides the own part of `other`, whose ranks it numbers by their places.
  Partition within(const Partition& other) const;
  /// Into runs of `part_size` places of each of this one's parts.
  Partition subdivided(int part_size) const;

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(parts_.size()); }
  int part_count() const { return static_cast<int>(members_.size()); }
  int part_of(int rank) const { return parts_.at(rank); }
  int place_of(int rank) const { return places_.at(rank); }
  std::span<const int> members_of(int part) const { return members_.at(part); }
  /// The same for equal partitions, on every rank.
  const std::vector<int>& parts() const { return parts_; }

  // Of this rank's own part.
  int part() const { return parts_[rank_]; }
  int place() const { return places_[rank_]; }
  std::span<const int> members() const { return members_[part()]; }
  int size() const { return static_cast<int>(members().size()); }

 private:
  int rank_;
  std::vector<int> parts_;
  std::vector<int> places_;
  std::vector<std::vector<int>> members_;
};

}  // namespace tessera::zero
