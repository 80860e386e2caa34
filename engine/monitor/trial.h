#pragma once

#include <cstdlib>

// What `tessera tune` tells a program's engines, through the environment.
namespace tessera {

/// The folder for the engines' reports.
inline constexpr const char* kTrialVariable = "TESSERA_TRIAL";
/// Which engine of a process is tuned, counted from 0.
inline constexpr const char* kTrialEngineVariable = "TESSERA_TRIAL_ENGINE";
/// Its overrides: one "key.path=value" to a line.
inline constexpr const char* kTrialOverridesVariable = "TESSERA_TRIAL_SET";

/// Whether this process is a trial, which must write no output and may be killed at any moment.
inline bool in_trial() {
  const char* folder = std::getenv(kTrialVariable);
  return folder != nullptr && *folder != '\0';
}

}  // namespace tessera
