#pragma once

#include "tessera/log.h"

namespace tessera {

/// All ranks have the same to say, so only the first prints it.
LogSink standard_error_of(int rank);

}  // namespace tessera
