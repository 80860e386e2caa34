#include "engine/monitor/csv_rows.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "engine/monitor/file_monitor.h"

namespace tessera::monitor {
namespace {

/// With its line end. Empty if that is missing.
std::string_view first_row_of(std::string_view rows) { return rows.substr(0, rows.find('\n') + 1); }

/// Where the rows past `samples` begin and end. A writer's samples never fall, so from where they
/// do, the rows are those of a program that keeps no journal.
std::pair<size_t, size_t> rows_past(std::string_view rows, int64_t samples) {
  size_t begin = 0;
  size_t end = 0;
  int64_t previous = 0;
  for (std::string_view row; !(row = first_row_of(rows.substr(end))).empty();) {
    int64_t own = -1;
    std::from_chars(row.data(), row.data() + row.size(), own);
    if (own < previous) break;
    previous = own;
    end += row.size();
    if (own <= samples) begin = end;
  }
  return {begin, end};
}

}  // namespace

void drop_torn_row(const std::filesystem::path& path) {
  if (!is_regular_file(path)) return;
  const files::InputFile file(path);
  if (file.size() == 0 || file.read_text(file.size() - 1, 1) == "\n") return;
  resize_file(path, file.read_text(0, file.size()).rfind('\n') + 1);
}

std::vector<Stretch> drop_rows(const std::filesystem::path& path,
                               const std::vector<Stretch>& stretches,
                               const std::set<std::string>& writers, int64_t samples) {
  const auto is_theirs = [&](const Stretch& each) { return writers.contains(each.writer); };
  if (std::ranges::none_of(stretches, is_theirs) || !is_regular_file(path)) return {};
  const files::InputFile file(path);
  const std::string text = file.read_text(0, file.size());
  std::string kept = text.substr(0, stretches.front().offset);
  std::vector<Stretch> moved;
  for (size_t i = 0; i < stretches.size() && stretches[i].offset < text.size(); ++i) {
    const Stretch& stretch = stretches[i];
    const size_t next = i + 1 < stretches.size() ? stretches[i + 1].offset : text.size();
    const auto rows = std::string_view(text).substr(stretch.offset, next - stretch.offset);
    if (!moved.empty()) moved.push_back({kept.size(), stretch.writer, stretch.first_row});
    size_t rest = 0;
    if (is_theirs(stretch) && checksum_of(first_row_of(rows)) == stretch.first_row) {
      if (const auto [begin, end] = rows_past(rows, samples); begin < end) {
        kept += rows.substr(0, begin);
        moved.push_back({kept.size()});
        rest = end;
      }
    }
    kept += rows.substr(rest);
  }
  if (moved.empty()) return {};
  // Whoever follows the file keeps it, unless another run's rows must move up.
  if (text.starts_with(kept)) {
    resize_file(path, kept.size());
  } else {
    files::publish_text(canonical(path), kept);
  }
  return moved;
}

}  // namespace tessera::monitor
