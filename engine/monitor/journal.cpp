// The lines are "from WRITER CHECKPOINT" and "rows WRITER OFFSET CHECKSUM FILE".

#include "engine/monitor/journal.h"

#include <fcntl.h>

#include <fstream>
#include <sstream>
#include <utility>

#include "engine/monitor/file_monitor.h"

namespace tessera::monitor {
namespace {

constexpr std::chrono::seconds kPatience(5);

std::string name_of(const Origin& origin) {
  return origin.saver + ':' + std::to_string(origin.number);
}

}  // namespace

Journal::Journal(const std::filesystem::path& folder, std::string writer)
    : path_(folder / ".tessera-runs"), writer_(std::move(writer)) {}

std::unique_ptr<files::Lock> Journal::lock() const {
  // If it cannot be opened, writing to it tells.
  auto held = std::make_unique<files::Lock>(
      files::Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_NONBLOCK | O_CLOEXEC, 0666)),
      kPatience);
  if (!held->timed_out()) return held;
  files::refuse_file(path_, "stays locked by another process",
                     "end that one, or give this run a job_name of its own");
}

void Journal::note_resume(const Origin& origin) const {
  append_to(path_, "from " + writer_ + ' ' + name_of(origin) + '\n');
}

void Journal::note_save() const { append_to(path_, "from " + writer_ + " itself\n"); }

void Journal::note(const std::string& file, const std::vector<Stretch>& stretches) const {
  std::ostringstream lines;
  lines.imbue(std::locale::classic());
  for (const Stretch& each : stretches) {
    lines << "rows " << each.writer << ' ' << each.offset << ' ' << each.first_row << ' ' << file
          << '\n';
  }
  append_to(path_, lines.str());
}

Journal::Contents Journal::read(const Origin& origin) const {
  Contents contents;
  std::ifstream lines;
  if (std::error_code ignored; is_regular_file(path_, ignored)) lines.open(path_);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    words.imbue(std::locale::classic());
    std::string kind;
    std::string subject;
    Stretch stretch;
    words >> kind >> stretch.writer;
    if (kind == "from" && words >> subject) {
      contents.superseded.erase(stretch.writer);
      if (subject == name_of(origin)) contents.superseded.insert(stretch.writer);
    } else if (kind == "rows" && words >> stretch.offset >> stretch.first_row >> subject &&
               subject.find('/') == std::string::npos) {
      std::vector<Stretch>& known = contents.stretches[subject];
      while (!known.empty() && known.back().offset >= stretch.offset) known.pop_back();
      known.push_back(std::move(stretch));
    }
  }
  contents.superseded.insert(writer_);
  if (!origin.branches) contents.superseded.insert(origin.saver);
  return contents;
}

}  // namespace tessera::monitor
