#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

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
  /// Throws `UsageError` if it holds the checkpoints of a run that is not to be resumed.
  RunFolder(std::filesystem::path path, bool resume);

  std::filesystem::path checkpoints() const { return path_ / "checkpoints"; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path evaluations() const { return path_ / "eval.jsonl"; }
  /// Whether the run is to be resumed, and has a checkpoint for that.
  bool resumes() const { return resumes_; }
  /// Empty, unless there are checkpoints and no file `latest`.
  const std::string& resume_tag() const { return resume_tag_; }

  /// For rank 0. Throws `UsageError` if it cannot be written. True if it has metrics already.
  bool create() const;
  /// Writes the config without its secrets, and the arguments that it does not hold.
  void describe(Config config, const TrainerArguments& arguments) const;
  /// What `describe` last wrote as the warm-up, if that can be read.
  std::optional<int64_t> described_warmup() const;

 private:
  std::filesystem::path path_;
  std::string resume_tag_;
  bool resumes_ = false;
};

/// Throws `UsageError` if a checkpoint's client state has another value at `path`.
void require_saved(const Config& saved, const std::string& path, int64_t value);

}  // namespace tessera::trainer
