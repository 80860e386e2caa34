#include "integrations/data/packing.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "tessera/error.h"

namespace tessera::data {

Packing::Packing(TokenFile file, int64_t length, Rows rows)
    : file_(std::move(file)), length_(length) {
  if (length < 1) {
    throw UsageError("the sequence length must be at least 1, not " + std::to_string(length));
  }
  if (rows == Rows::packed) {
    pack(take_records());
    return;
  }
  pieces_ = take_records();
  row_ends_.resize(pieces_.size());
  std::iota(row_ends_.begin(), row_ends_.end(), 1);
}

/// Returns all that is no whole sequence of text.
std::vector<Piece> Packing::take_records() {
  std::vector<Piece> pieces;
  for (size_t i = 0; i < file_.records(); ++i) {
    auto [piece, runs_on] = file_.record(i);
    if (runs_on) {
      if (piece.count >= length_) texts_.push_back({text_sequences_, piece.first});
      text_sequences_ += piece.count / length_;
      piece = {piece.first + (piece.count / length_ * length_), piece.count % length_};
    } else {
      ++examples_;
      longest_ = std::max(longest_, piece.count);
    }
    if (piece.count > length_) {
      piece.count = length_;
      if (!has_target(piece)) piece.count = 0;
      ++(piece.count > 0 ? shortened_ : dropped_);
    }
    if (piece.count > 0) pieces.push_back(piece);
  }
  return pieces;
}

bool Packing::has_target(Piece piece) const {
  std::vector<int64_t> inputs(piece.count);
  std::vector<int64_t> targets(piece.count);
  file_.read(piece, inputs, targets);
  return std::ranges::count(targets, TokenFile::kIgnored) < piece.count;
}

// Best fit, from the longest piece down. The rows then follow their earliest pieces in the file.
void Packing::pack(std::vector<Piece> pieces) {
  std::ranges::stable_sort(pieces, std::greater(), &Piece::count);
  std::vector<std::vector<Piece>> rows;
  std::multimap<int64_t, size_t> by_room;
  for (const Piece& piece : pieces) {
    auto fit = by_room.lower_bound(piece.count);
    if (fit == by_room.end()) {
      fit = by_room.emplace(length_, rows.size());
      rows.emplace_back();
    }
    const auto [room, row] = *fit;
    by_room.erase(fit);
    rows[row].push_back(piece);
    if (room > piece.count) by_room.emplace(room - piece.count, row);
  }
  for (std::vector<Piece>& row : rows) std::ranges::sort(row, {}, &Piece::first);
  std::ranges::sort(rows, {}, [](const std::vector<Piece>& row) { return row.front().first; });
  for (const std::vector<Piece>& row : rows) {
    pieces_.insert(pieces_.end(), row.begin(), row.end());
    row_ends_.push_back(pieces_.size());
  }
}

void Packing::read(size_t sequence, std::span<int64_t> inputs, std::span<int64_t> targets,
                   std::span<int64_t> positions) const {
  if (sequence >= sequences()) {
    throw UsageError("cannot read sequence " + std::to_string(sequence) + " of '" +
                     file_.path().string() + "'; it has " + std::to_string(sequences()) +
                     " sequences of " + std::to_string(length_) + " tokens");
  }
  int64_t filled = 0;
  const auto add = [&](Piece piece) {
    file_.read(piece, inputs.subspan(filled), targets.subspan(filled));
    const std::span rest = positions.subspan(filled);
    std::iota(rest.begin(), rest.end(), 0);
    filled += piece.count;
  };
  if (sequence < text_sequences_) {
    const Text& text = *std::prev(std::ranges::upper_bound(texts_, sequence, {}, &Text::sequence));
    add({text.first + (static_cast<int64_t>(sequence - text.sequence) * length_), length_});
  } else {
    const size_t row = sequence - text_sequences_;
    for (size_t i = row > 0 ? row_ends_[row - 1] : 0; i < row_ends_[row]; ++i) add(pieces_[i]);
  }
  std::ranges::fill(inputs.subspan(filled), 0);
  std::ranges::fill(targets.subspan(filled), TokenFile::kIgnored);
}

double Packing::padding() const {
  auto empty = static_cast<double>(row_ends_.size()) * static_cast<double>(length_);
  for (const Piece& piece : pieces_) empty -= static_cast<double>(piece.count);
  return empty > 0 ? empty / static_cast<double>(sequences()) / static_cast<double>(length_) : 0;
}

std::string Packing::long_records() const {
  if (shortened_ + dropped_ == 0) return "";
  return std::to_string(shortened_ + dropped_) + " of the " + std::to_string(examples_) +
         " records in '" + file_.path().string() + "' are longer than a sequence of " +
         std::to_string(length_) + ": " + std::to_string(shortened_) + " lose their end, and " +
         std::to_string(dropped_) + " are left out, since no target fits; the longest needs " +
         std::to_string(longest_);
}

}  // namespace tessera::data
