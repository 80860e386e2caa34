#pragma once

#include <string>
#include <vector>

#include "engine/config/node.h"
#include "engine/config/resolve.h"

namespace tessera::config {

/// Collects what there is to say about a config, so that all is said at once.
class Findings {
 public:
  void error(const Cursor& at, const std::string& text) { add(at, text, std::nullopt); }
  void warning(const Cursor& at, const std::string& text) { add(at, text, LogLevel::warning); }
  void notice(const Cursor& at, const std::string& text) { add(at, text, LogLevel::notice); }
  /// The key has no effect. All such keys share one notice.
  void idle(const Cursor& at) { idle_.push_back(at.path()); }

  /// Whether the value was refused, so that a check of its relation to others would mislead.
  bool refused(const Cursor& at) const;

  /// Throws if there is an error. Warnings then join the message, as a typo may be the cause.
  std::vector<Remark> conclude(bool strict) const;

 private:
  struct Finding {
    std::optional<LogLevel> level;  ///< Empty for an error.
    Origin origin;
    std::string path;
    std::string text;
  };

  void add(const Cursor& at, const std::string& text, std::optional<LogLevel> level) {
    findings_.push_back({level, at.origin(), at.path(), text});
  }

  std::vector<Finding> findings_;
  std::vector<std::string> idle_;
};

}  // namespace tessera::config
