#include "engine/config/findings.h"

#include <algorithm>

#include "tessera/error.h"

namespace tessera::config {

bool Findings::refused(const Cursor& at) const {
  return std::any_of(findings_.begin(), findings_.end(), [&](const Finding& finding) {
    return !finding.level && finding.path == at.path();
  });
}

std::vector<Remark> Findings::conclude(bool strict) const {
  std::vector<Finding> by_line = findings_;
  std::stable_sort(by_line.begin(), by_line.end(), [](const Finding& a, const Finding& b) {
    return a.origin.line < b.origin.line;
  });
  std::vector<Remark> remarks;
  std::vector<std::string> problems;
  bool failed = false;
  for (const auto& [level, origin, path, text] : by_line) {
    const bool fatal = !level || (strict && level == LogLevel::warning);
    failed = failed || fatal;
    if (level != LogLevel::notice) {
      problems.push_back(locate(origin, path, fatal ? text : "warning: " + text));
    }
    if (level) remarks.push_back({*level, locate(origin, path, text)});
  }
  if (failed) throw ConfigError(join(problems, "\n"));
  if (!idle_.empty()) {
    remarks.push_back({LogLevel::notice, "these config keys have no effect: " + join(idle_, ", ")});
  }
  return remarks;
}

}  // namespace tessera::config
