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
  /// Throws `UsageError`, or `ConfigError` for the file of --config.
  bool parse(int argc, const char* const* argv);
  /// Declares the flags beside a program's own. `notify` then stores those that were given here.
  void add_flags(boost::program_options::options_description& flags);

  Config config = {};
  /// Each is a "key.path=value" for `Config::assign`. The flag is --set.
  std::vector<std::string> assignments = {};
  /// The folder for metrics, the resolved config and checkpoints. Empty writes nothing.
  std::filesystem::path output = {};

  /// Training ends at the first of these limits, or without either after one epoch.
  std::optional<int64_t> steps = {};
  std::optional<int64_t> epochs = {};

  /// Each of these fills an "auto" or a gap in the config, and overrides a value with a notice.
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

  /// Evaluation runs after every so many steps, or else after each of `epochs`; and at the end.
  std::optional<int64_t> eval_every = {};
  /// Of one rank. By default the micro-batch.
  std::optional<int64_t> eval_batch_size = {};

  /// Saves after every so many steps, and not only at the end.
  std::optional<int64_t> save_every = {};
  /// Checkpoints to keep. 0 keeps all.
  int64_t keep_last = 0;
  /// Goes on from the latest checkpoint in `output`, if there is one.
  bool resume = false;

  /// Has LibTorch use only kernels that give the same bits in every run, which on a GPU are slower.
  bool deterministic = false;
};

}  // namespace tessera
