#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "engine/config/settings.h"
#include "integrations/models/gpt_spec.h"
#include "integrations/train/text_data.h"
#include "tessera/config.h"

namespace tessera::training {

/// What the user asked of `tessera train`.
struct Request {
  Config config;
  std::string data;
  std::string output;
  std::string model = "gpt";
  int64_t steps = 0;
  int64_t seq_len = 128;
  int64_t seed = 0;
  int64_t sample_bytes = 0;
  int64_t save_every = 0;
  int keep_last = 0;
  bool resume = false;
};

/// A request, checked and completed.
struct Plan {
  Config config;  ///< With an optimizer, and no "auto" that the engine would refuse.
  config::Settings settings;
  models::GptSpec model;
  TextData data;
  std::filesystem::path checkpoints;
  std::string resume_tag;            ///< Empty unless there are checkpoints and no file `latest`.
  std::filesystem::path metrics;     ///< Empty except on rank 0.
  std::vector<std::string> notices;  ///< What was decided on the user's behalf.
};

struct Place {
  int rank = 0;
  int world_size = 1;
};

/// Throws `ConfigError` or `UsageError` for whatever can be refused without a model. If all is
/// well, rank 0 creates the output folder.
Plan make_plan(const Request& request, Place place);

}  // namespace tessera::training
