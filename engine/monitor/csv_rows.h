#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "engine/monitor/journal.h"

// Taking rows out of a CSV file that other runs may share. See Note [Whose points].
namespace tessera::monitor {

/// Cuts off a last line that has no end.
void drop_torn_row(const std::filesystem::path& path);

/// Removes the rows of `writers` that are past `samples`. Returns the file's stretches from the
/// first change on, which are none if nothing has changed.
std::vector<Stretch> drop_rows(const std::filesystem::path& path,
                               const std::vector<Stretch>& stretches,
                               const std::set<std::string>& writers, int64_t samples);

}  // namespace tessera::monitor
