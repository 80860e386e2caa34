#pragma once

#include <optional>
#include <string>

#include "zero/comm/rendezvous.h"

namespace tessera {

struct Launch {
  zero::Rendezvous rendezvous;
  std::optional<int> local_rank = {};
};

/// What the variables of the innermost launcher say. With none, one rank. Throws `UsageError` if
/// they tell of other ranks, but not enough to join them.
Launch launch_from_environment();

/// How many processes a launcher has started, with this one. Without a launcher, 1.
int launched_tasks();

/// Which of them this one is. Unlike `launch_from_environment`, it needs no way to reach the
/// others.
int launched_rank();

/// For a program's `--ranks`: whether a launcher has already made this process one of so many.
/// Throws `UsageError` if torchrun or `tessera launch` has started another number.
bool is_launched_as_one_of(int ranks);

/// An environment variable, unless it is unset or empty.
std::optional<std::string> variable(const char* name);

}  // namespace tessera
