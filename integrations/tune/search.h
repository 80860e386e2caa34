#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "integrations/tune/run.h"
#include "integrations/tune/subject.h"

namespace tessera::tune {

struct Result {
  Choice choice;
  Outcome outcome;
};

/// Settles one thing after another: where state rests, the micro-batch, the unit size.
class Search {
 public:
  using Runner = std::function<Outcome(const Choice&)>;

  /// `first` is the outcome of the config as given, which is the first of `max_trials`.
  Search(const Subject& subject, const Bytes& budget, int max_trials, Runner runner, Outcome first);

  void run();

  /// The measured ones, fastest first, and then the rest as they came.
  std::vector<Result> ranked() const;
  std::optional<Result> best() const;
  /// The program does not follow the engine's micro-batch size, so that was left alone.
  bool micro_batch_ignored() const { return micro_batch_ignored_; }
  /// There was more to try than `max_trials` allowed.
  bool cut_short() const { return cut_short_; }

 private:
  std::vector<Choice> placements() const;
  void try_placements();
  void try_to_fit();
  void try_micro_batches();
  void try_less_sharding();
  void try_unit_sizes();

  Verdict attempt(const Choice& choice);
  bool wins(const Choice& choice);
  bool can_vary_micro_batch() const;
  void check_micro_batch(const Result& result);
  std::optional<int64_t> larger(int64_t micro_batch) const;
  std::optional<int64_t> smaller(int64_t micro_batch) const;

  const Subject& subject_;
  Bytes budget_;
  int trials_left_;
  Runner runner_;
  std::vector<int64_t> micro_batches_;  ///< Those that keep the global batch, ascending.
  std::vector<Result> results_;
  bool micro_batch_ignored_ = false;
  bool cut_short_ = false;
};

}  // namespace tessera::tune
