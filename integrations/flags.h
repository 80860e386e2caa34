#pragma once

#include <boost/program_options.hpp>
#include <cstdint>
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
