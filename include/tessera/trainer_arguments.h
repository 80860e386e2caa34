#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tessera/config.h"
#include "tessera/export.h"

namespace boost::program_options {
class options_description;
}

namespace tessera {

enum class Precision { fp32, bf16, fp16 };

/// What a `Trainer` is to do. Each field has a command-line flag of its name.
struct TESSERA_API TrainerArguments {
  /// Takes the flags of a program that has no others. Returns false if it printed the help instead.
  /// Throws `UsageError`, or `ConfigError` for the file of --config. A launcher's --local_rank or
  /// --local-rank is accepted, but a value above 0 is refused unless LOCAL_RANK confirms it.
  bool parse(int argc, const char* const* argv);
  /// Declares the flags beside a program's own. `notify` then stores those that were given here.
  void add_flags(boost::program_options::options_description& flags);

  Config config = {};
  /// Each is a "key.path=value" for `Config::assign`. The flag is --set.
  std::vector<std::string> assignments = {};
  /// The folder for metrics, the resolved config and checkpoints. Empty writes nothing.
  ///
  /// A run holds a lock on its file ".lock", if the file system has locks. A run that starts from
  /// step 0 first moves any old logs, with their config and arguments, to a new "earlierN" folder;
  /// a resumed run moves the log lines that follow its checkpoint. The resolved config gets no
  /// wider read permissions than the config's file.
  std::filesystem::path output = {};

  /// Training ends at the first of these limits, or without either after one epoch.
  std::optional<int64_t> steps = {};
  std::optional<int64_t> epochs = {};

  /// Each of these fills an "auto" or a gap in the config, and overrides a value with a notice.
  /// If the three batch sizes then disagree, one that no argument gives is derived again: first the
  /// accumulation steps, then the micro-batch.
  std::optional<int64_t> batch_size = {};  ///< Of a step, on all ranks.
  std::optional<int64_t> micro_batch_size = {};
  std::optional<int64_t> accumulation_steps = {};
  std::optional<double> learning_rate = {};
  std::optional<double> weight_decay = {};
  std::optional<int64_t> warmup_steps = {};
  std::optional<double> gradient_clipping = {};
  std::optional<Precision> precision = {};

  /// Decides the order of the samples. No generator is reseeded.
  int64_t seed = 0;
  bool shuffle = true;
  /// Leaves out an epoch's last step if it is short of samples.
  bool drop_last = false;
  /// Has another thread fetch the next micro-batch of a dataset while this one trains on the last.
  /// It never runs beside a callback, an evaluation or a save, nor across the end of an epoch. If
  /// the dataset draws from LibTorch's global generator, runs are no longer repeatable.
  bool fetch_ahead = false;

  /// Evaluation runs after every so many steps, or else after each of `epochs`; and at the end.
  std::optional<int64_t> eval_every = {};
  /// Of one rank. By default the micro-batch.
  std::optional<int64_t> eval_batch_size = {};

  /// The evaluation metric that tells the best checkpoint: "loss", or a name after "min:" or
  /// "max:". That checkpoint has the tag "best", and `keep_last` never removes it.
  std::optional<std::string> best_metric = {};
  /// Ends training after so many evaluations in a row that do not improve that metric, by default
  /// the loss, by more than `min_delta`. 0 never does. A resumed run keeps these three values and
  /// its count, so one that has stopped goes on only with more patience.
  std::optional<int64_t> patience = {};
  std::optional<double> min_delta = {};

  /// Saves after every so many steps, and not only at the end.
  std::optional<int64_t> save_every = {};
  /// Checkpoints to keep. 0 keeps all.
  int64_t keep_last = 0;
  /// Goes on from the latest checkpoint in `output`, if there is one.
  ///
  /// A learning rate or weight decay that neither the arguments nor the config give keeps its saved
  /// value. With a new batch size, a run limited by `epochs` lasts the steps so far plus those that
  /// the remaining samples need. If the size of the data or `shuffle` has changed, the current
  /// epoch starts again. A different seed is refused.
  bool resume = false;

  /// Has LibTorch use only kernels that give the same bits in every run, which on a GPU are slower.
  /// These settings are process-wide, so `train` and `evaluate` restore yours when they return.
  bool deterministic = false;
};

}  // namespace tessera
