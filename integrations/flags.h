#pragma once

#include <array>
#include <boost/program_options.hpp>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <string>
#include <string_view>

#include "tessera/error.h"

// How a command line is read, by the command and by `TrainerArguments` alike.
namespace tessera {

namespace po = boost::program_options;

inline constexpr const char* kSetFlagHelp =
    "override a config key, as in zero_optimization.stage=3; repeatable";

/// DeepSpeed's launcher and torch.distributed.launch make one of these a program's first argument.
/// Both set the variables that a `World` reads too.
inline constexpr std::array<const char*, 2> kLocalRankFlags = {"local_rank", "local-rank"};

/// A flag that came without those variables would leave each process to train as rank 0 of 1.
inline void check_local_rank(const std::string& value) {
  const char* variable = std::getenv("LOCAL_RANK");
  if (value == "0" || value == "-1" || (variable != nullptr && value == variable)) return;
  throw UsageError("--local_rank is " + value + ", and LOCAL_RANK is " +
                   (variable != nullptr ? variable : "not set") +
                   "; leave the flag to a launcher that sets both, or use `tessera launch`");
}

/// Only --help so far, which prints the flags under `caption`.
inline po::options_description flags_with_help(const std::string& caption) {
  po::options_description flags(caption, /*line_length=*/100);
  flags.add_options()("help,h", "print this help");
  return flags;
}

/// Stores the values. Returns false if it printed the help instead. Throws `po::error`.
inline bool parse_flags(po::command_line_parser parser, const po::options_description& flags,
                        const po::positional_options_description& positional,
                        po::variables_map& values) {
  // An abbreviation that works today would break when a later flag shares it.
  const int style = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  po::store(parser.options(flags).positional(positional).style(style).run(), values);
  if (values.count("help") != 0) {
    std::cout << flags;
    return false;
  }
  po::notify(values);
  return true;
}

/// Throws `UsageError` unless `low <= value <= high`.
inline void require_range(std::string_view flag, int64_t value, int64_t low,
                          int64_t high = std::numeric_limits<int32_t>::max()) {
  if (value >= low && value <= high) return;
  throw UsageError(std::string(flag) + " must be from " + std::to_string(low) + " to " +
                   std::to_string(high) + ", not " + std::to_string(value));
}

}  // namespace tessera
