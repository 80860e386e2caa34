#pragma once

#include <string>
#include <vector>

#include "integrations/tune/search.h"

namespace tessera::tune {

/// One trial on one line, without a line end.
std::string describe(const Choice& choice, const Outcome& outcome);

/// One row for each result, with the columns of the tiers that any of them uses.
std::string table_of(const std::vector<Result>& results, const Choice& given);

}  // namespace tessera::tune
