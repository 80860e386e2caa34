#include "engine/monitor/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <exception>
#include <fstream>
#include <limits>

namespace tessera::monitor {
namespace {

/// Leaves room for a checksum and the extension within NAME_MAX.
constexpr size_t kLongestStem = 200;

bool is_control(char c) { return static_cast<unsigned char>(c) < ' ' || c == '\x7f'; }

/// The name's last part, as one cell on one line that no spreadsheet takes for a formula.
std::string heading_of(const std::string& name) {
  std::string text = name.substr(name.rfind('/') + 1);
  std::ranges::replace_if(text, is_control, ' ');
  const size_t first = text.find_first_not_of(' ');
  if (first != std::string::npos && first == text.find_first_of("=+-@")) text.insert(0, 1, '\'');
  if (text.find_first_of(",;\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

std::string shortest_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

/// Cuts off a torn last line, and the rows at the end that are past `samples`. If the file ends in
/// `newer`, those that come before that count as its end.
void trim(const std::filesystem::path& path, int64_t samples, const std::string& newer = "") {
  if (!std::filesystem::is_regular_file(path)) return;
  std::ifstream lines(path, std::ios::binary);
  if (!lines) return;
  std::string end(newer.size(), '\0');
  lines.seekg(-std::ssize(end), std::ios::end).read(end.data(), std::ssize(end));
  const std::string moved = end == newer ? newer : "";
  const uintmax_t older = std::filesystem::file_size(path) - moved.size();
  lines.clear();
  lines.seekg(0);
  uintmax_t kept = 0;
  uintmax_t passed = 0;
  for (std::string line; passed < older && std::getline(lines, line) && !lines.eof();) {
    int64_t row = 0;
    std::from_chars(line.data(), line.data() + line.size(), row);
    passed += line.size() + 1;
    if (row <= samples) kept = passed;
  }
  if (lines.bad()) return;
  std::filesystem::resize_file(path, kept);
  if (!moved.empty()) append_to(path, moved);
}

}  // namespace

const std::filesystem::path& CsvMonitor::file_of(const std::string& name) {
  if (const auto known = files_.find(name); known != files_.end()) return known->second;
  size_t length = std::min(name.size(), kLongestStem);
  while (length > 0 && (name[length] & 0xC0) == 0x80) --length;  // Not inside a character.
  std::string stem = name.substr(0, length);
  std::ranges::replace_if(
      stem, [](char c) { return c == '/' || c == ' ' || is_control(c); }, '_');
  const std::filesystem::path plain = folder() / (stem + ".csv");
  const bool taken =
      std::ranges::any_of(files_, [&](const auto& each) { return each.second == plain; });
  if (taken || length < name.size()) stem += "_" + std::to_string(checksum_of(name));
  return files_[name] = folder() / (stem + ".csv");
}

void CsvMonitor::write_row(const Measurement& measurement) {
  const bool first = !files_.contains(measurement.name);
  const std::filesystem::path& path = file_of(measurement.name);
  if (resumed_at_ && measurement.samples > *resumed_at_ &&
      trimmed_.insert(measurement.name).second) {
    trim(path, *resumed_at_, rows_at_resume_[measurement.name]);
  } else if (first) {
    trim(path, std::numeric_limits<int64_t>::max());
  }
  std::error_code missing;
  const bool headed = std::filesystem::file_size(path, missing) > 0 && !missing;
  const std::string row =
      std::to_string(measurement.samples) + ',' + shortest_text(measurement.value) + '\n';
  append_to(path, (headed ? "" : "step," + heading_of(measurement.name) + '\n') + row);
  if (resumed_at_ && !trimmed_.contains(measurement.name)) rows_at_resume_[measurement.name] += row;
}

void CsvMonitor::write(std::span<const Measurement> measurements) {
  std::exception_ptr failure;
  for (const Measurement& measurement : measurements) {
    try {
      write_row(measurement);
    } catch (const std::exception&) {
      failure = std::current_exception();  // The other files may be sound.
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void CsvMonitor::resume_at(int64_t samples) {
  resumed_at_ = samples;
  rows_at_resume_.clear();
  trimmed_.clear();
}

}  // namespace tessera::monitor
