#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "integrations/trainer/run_folder.h"
#include "tessera/trainer.h"

namespace tessera::trainer {

/// Judges a run's evaluations: which is the best, and when they have ceased to improve.
///
/// The count towards the patience is saved with each checkpoint, so a resumed run stops where the
/// first would have. The best checkpoint may be later than the one that the run resumes from, so
/// the value to beat is read from that checkpoint itself.
class BestResult {
 public:
  /// It does nothing unless the arguments ask for it. Throws `UsageError` for arguments that do not
  /// fit, and if `folder` has a best checkpoint that this run could not compare its own with.
  BestResult(const TrainerArguments& arguments, size_t evaluation_samples, const RunFolder* folder);
  BestResult() = default;

  bool is_active() const { return !metric_.empty(); }
  /// Whether it is the best so far. Only evaluations that are `scheduled` count for the patience.
  bool judge(int64_t step, const Metrics& metrics, bool scheduled);
  void set_path(const std::filesystem::path& path) { best_.value().path = path; }
  const std::optional<BestCheckpoint>& best() const { return best_; }
  bool has_lost_patience() const { return patience_ > 0 && misses_ >= patience_; }
  std::string describe_stop() const;

  void save(Config& state) const;
  void load(const Config& state);

 private:
  void read_best(const RunFolder& folder);
  bool is_comparable(const Config& state) const;
  std::string criterion() const { return (sign_ > 0 ? "max:" : "min:") + metric_; }

  std::string metric_;
  double sign_ = -1;  ///< Times the metric, it is better when greater.
  int64_t samples_ = 0;
  int64_t patience_ = 0;
  double min_delta_ = 0;
  std::optional<BestCheckpoint> best_;
  std::optional<double> last_improvement_;
  int64_t misses_ = 0;
};

}  // namespace tessera::trainer
