#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "tessera/config.h"
#include "zero/comm/ranks.h"

// Rank 0 publishes what all ranks write, so they need one folder. These tell them so before a save.
namespace tessera::checkpoints {

/// Inside a collective call. What to tell the user if the ranks mean different folders by `folder`,
/// which need not exist. It leaves nothing there, and cannot tell if rank 0 may not write.
std::optional<std::string> why_not_shared(zero::Ranks& ranks, const std::filesystem::path& folder);

/// Collective. Throws that as a `UsageError` on every rank.
void require_shared(zero::Ranks& ranks, const std::filesystem::path& folder);

/// Throws `ConfigError` if the config says that each of several machines has its own folder.
void refuse_node_local_storage(const Config& config, const zero::Ranks& ranks);

}  // namespace tessera::checkpoints
