#pragma once

#include <string>
#include <vector>

#include "engine/config/node.h"
#include "engine/monitor/trial_report.h"
#include "integrations/tune/budget.h"

namespace tessera::tune {

using config::OffloadDevice;

/// The values of the keys that are tuned.
struct Choice {
  bool operator==(const Choice&) const = default;

  int stage = 0;
  OffloadDevice optimizer = OffloadDevice::none;
  OffloadDevice weights = OffloadDevice::none;
  int64_t micro_batch = 1;
  int64_t unit_size = 0;  ///< 0 leaves it, and the buckets, as given.
};

/// "none", "cpu" or "nvme".
std::string name_of(OffloadDevice device);

/// The engine that is tuned, as its program sets it up, and what a choice would mean for it.
class Subject {
 public:
  /// `nvme_path` may be empty, and replaces the config's.
  Subject(const monitor::TrialPlan& plan, std::string nvme_path);

  const monitor::TrialPlan& plan() const { return plan_; }
  const config::BatchSettings& batch() const { return settings_.batch; }
  bool has_nvme() const { return !nvme_path_.empty(); }
  Choice given() const;

  /// The least that a rank will hold: its state, and what the process has beside the model.
  Bytes planned(const Choice& choice) const;

  /// The assignments that turn the program's config into `choice`.
  std::vector<std::string> overrides(const Choice& choice) const;
  /// The user's `file`, changed only where `choice` needs it.
  Config tuned(const Config& file, const Choice& choice) const;
  /// As "key=value", what the program has set over `file` against `choice`, and may set again.
  std::vector<std::string> contested(const Config& file, const Choice& choice) const;

 private:
  struct Setting {
    std::string path;
    config::Node value;
    config::Node fallback = {};  ///< What holds where the key is unset.
  };

  std::vector<Setting> settings_for(const Config& target, const Choice& choice) const;
  void add_batch(std::vector<Setting>& to, const Config& target, int64_t micro_batch) const;
  std::vector<std::string> assignments(const Config& target, const Choice& choice) const;

  monitor::TrialPlan plan_;
  Config given_;
  config::Settings settings_;
  std::string nvme_path_;
  bool own_nvme_path_;
};

}  // namespace tessera::tune
