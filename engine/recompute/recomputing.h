#pragma once

namespace tessera {

/// Whether this thread is running the function of a `tessera::checkpoint` again, for backward.
bool is_recomputing();

}  // namespace tessera
