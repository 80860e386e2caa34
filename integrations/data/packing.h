#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "integrations/data/token_file.h"

namespace tessera::data {

/// Lays a token file's records out as sequences of one length.
///
/// Plain text is cut into consecutive sequences, which come first. Any other record stays whole if
/// it fits, and otherwise loses its end, so that each target keeps all that comes before it.
class Packing {
 public:
  enum class Rows { packed, one_record };

  /// Throws `UsageError` for a length below 1.
  Packing(TokenFile file, int64_t length, Rows rows);

  const TokenFile& file() const { return file_; }
  size_t sequences() const { return text_sequences_ + row_ends_.size(); }

  /// Fills three spans of the length. `positions` count from 0 in each record, and go on through
  /// the padding, where inputs are 0 and targets are ignored.
  void read(size_t sequence, std::span<int64_t> inputs, std::span<int64_t> targets,
            std::span<int64_t> positions) const;

  /// The share of all positions.
  double padding() const;
  /// A sentence on the records that were longer than a sequence. Empty if none was.
  std::string long_records() const;

 private:
  /// A text's whole sequences.
  struct Text {
    size_t sequence = 0;  ///< Its first.
    int64_t first = 0;
  };

  std::vector<Piece> take_records();
  bool has_target(Piece piece) const;
  void pack(std::vector<Piece> pieces);

  TokenFile file_;
  int64_t length_;
  std::vector<Text> texts_;
  size_t text_sequences_ = 0;
  std::vector<Piece> pieces_;     ///< Of the other sequences, in their order.
  std::vector<size_t> row_ends_;  ///< In `pieces_`.
  int64_t examples_ = 0;          ///< Records that are no plain text.
  int64_t shortened_ = 0;
  int64_t dropped_ = 0;
  int64_t longest_ = 0;
};

}  // namespace tessera::data
