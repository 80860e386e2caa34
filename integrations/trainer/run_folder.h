#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "engine/files/lock.h"
#include "tessera/trainer.h"

namespace tessera::trainer {

/// One JSON object per line, each with a "step". Numbers round-trip; one that is not finite is
/// null.
class JsonLines {
 public:
  /// Keeps the whole lines of the steps up to `last_step`, and drops the rest.
  static void cut(const std::filesystem::path& path, int64_t last_step);

  /// Appends.
  explicit JsonLines(const std::filesystem::path& path) : path_(path), out_(path, std::ios::app) {}

  /// Flushes the line. Throws `FileError`.
  void write(const StepReport& report);
  void write(int64_t step, const Metrics& metrics);

 private:
  void write_line(const std::string& line);

  std::filesystem::path path_;
  std::ofstream out_;
};

/// The output folder of a run.
class RunFolder {
 public:
  /// While it lives, no other run trains into the folder. Throws `UsageError` if one does.
  class Lock {
   public:
    explicit Lock(const RunFolder& folder);

   private:
    files::Lock lock_;
  };

  /// Throws `UsageError` if it holds the checkpoints of a run that is not to be resumed.
  RunFolder(std::filesystem::path path, bool resume);

  std::filesystem::path checkpoints() const { return path_ / "checkpoints"; }
  std::filesystem::path best() const { return checkpoints() / "best"; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path evaluations() const { return path_ / "eval.jsonl"; }
  /// Whether the run is to be resumed, and has a checkpoint for that.
  bool resumes() const { return resumes_; }
  /// Throws `UsageError` if it holds any.
  void require_no_checkpoint() const;
  /// What `describe` last wrote as the warm-up, if that can be read.
  std::optional<int64_t> described_warmup() const;

  // The rest is for rank 0.
  /// Throws `UsageError` if it cannot be written.
  void create() const;
  /// Leaves in the logs the lines up to the step that the run has resumed from, if any. The others
  /// move to a new folder, with a copy of what `describe` wrote for them. Returns that folder.
  std::optional<std::filesystem::path> rewind(std::optional<int64_t> step) const;
  /// Writes the config without its secrets, and the arguments that it does not hold.
  void describe(const Config& config, const TrainerArguments& arguments) const;

 private:
  std::filesystem::path resolved_config() const { return path_ / "resolved_config.json"; }
  std::filesystem::path other_arguments() const { return path_ / "arguments.json"; }

  std::filesystem::path path_;
  bool resumes_;
};

/// Throws `UsageError` if a checkpoint's client state has another value at `path`.
void require_saved(const Config& saved, const std::string& path, int64_t value);

}  // namespace tessera::trainer
