#pragma once

#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "zero/unit.h"

// What does not rest where it is computed streams through in chunks: one is read and another
// written while a third is worked on.
namespace tessera::zero {

struct Chunk {
  Unit* unit = nullptr;
  Range range;
  std::vector<const Parameter*> parameters = {};  ///< The chosen ones that reach into it.
};

/// Cuts `range` into chunks of at most `limit` elements, and leaves out those with nothing chosen.
template <class Chosen>
std::vector<Chunk> cut_into_chunks(Unit& unit, Range range, int64_t limit, const Chosen& chosen) {
  std::vector<Chunk> chunks;
  for (const Range& part : range.chunks(limit)) {
    Chunk chunk{.unit = &unit, .range = part};
    for (const Parameter* each : unit.parameters) {
      if (chosen(each) && !(each->range & part).empty()) chunk.parameters.push_back(each);
    }
    if (!chunk.parameters.empty()) chunks.push_back(std::move(chunk));
  }
  return chunks;
}

/// Hands out chunks in order, each with what `open` made of it, which it calls one chunk early.
template <class Opened, class Item = Chunk>
class ReadAhead {
 public:
  ReadAhead(std::vector<Item> chunks, std::function<Opened(const Item&)> open)
      : chunks_(std::move(chunks)), open_(std::move(open)) {}

  /// Null at the end.
  const Item* peek() const { return next_ < chunks_.size() ? &chunks_[next_] : nullptr; }

  std::pair<const Item&, Opened> next() {
    while (opened_.size() < 2 && next_ + opened_.size() < chunks_.size()) {
      opened_.push_back(open_(chunks_[next_ + opened_.size()]));
    }
    std::pair<const Item&, Opened> result(chunks_[next_++], std::move(opened_.front()));
    opened_.pop_front();
    return result;
  }

 private:
  std::vector<Item> chunks_;
  std::function<Opened(const Item&)> open_;
  std::deque<Opened> opened_;
  size_t next_ = 0;
};

}  // namespace tessera::zero
