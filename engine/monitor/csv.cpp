#include "engine/monitor/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <exception>

#include "engine/monitor/csv_rows.h"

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

uintmax_t size_of(const std::filesystem::path& path) {
  std::error_code missing;
  const uintmax_t size = std::filesystem::file_size(path, missing);
  return missing ? 0 : size;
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
  const std::filesystem::path& path = file_of(measurement.name);
  const std::string row =
      std::to_string(measurement.samples) + ',' + shortest_text(measurement.value) + '\n';
  uintmax_t size = size_of(path);
  const auto end = ends_.find(measurement.name);
  const bool goes_on =
      end != ends_.end() && end->second.size == size && end->second.samples <= measurement.samples;
  if (!goes_on) {
    drop_torn_row(path);
    size = size_of(path);
  }
  const std::string heading = size > 0 ? "" : "step," + heading_of(measurement.name) + '\n';
  if (!goes_on) {
    journal().note(path.filename(),
                   {{size + heading.size(), journal().writer(), checksum_of(row)}});
  }
  append_to(path, heading + row);
  ends_[measurement.name] = {size + heading.size() + row.size(), measurement.samples};
}

void CsvMonitor::supersede(const Origin& origin) {
  ends_.clear();
  const Journal::Contents contents = journal().read(origin);
  for (const auto& [file, stretches] : contents.stretches) {
    journal().note(file,
                   drop_rows(folder() / file, stretches, contents.superseded, origin.samples));
  }
}

void CsvMonitor::write(std::span<const Measurement> measurements) {
  if (measurements.empty()) return;
  const auto lock = journal().lock();
  std::exception_ptr failure;
  const auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (const std::exception&) {
      failure = std::current_exception();  // The other files may be sound.
    }
  };
  if (const Origin* origin = passed_by(measurements)) {
    attempt([&] { supersede(*origin); });
    forget_origin();  // Another try would take the rows that follow too.
  }
  for (const Measurement& measurement : measurements) attempt([&] { write_row(measurement); });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tessera::monitor
