#pragma once

#include <string>
#include <vector>

namespace tessera {

inline constexpr int kExitFailed = 1;
inline constexpr int kExitRefused = 2;
inline constexpr int kMaxLocalRanks = 1024;

/// Runs `command` as `ranks` local processes with torchrun's variables, and waits for them. When
/// one fails, the others are stopped. Neither they nor their children outlive this call or this
/// process, unless they leave their process group.
///
/// Returns an exit status: 0, `kExitRefused` if a rank exited with that, `kExitFailed` for any
/// other failure, or 128 plus the signal after SIGINT or SIGTERM, which it handles and forwards
/// while it runs. After one SIGTERM the ranks have ten minutes, and if all end well it returns 0.
/// Throws `UsageError` if the command cannot be started.
int launch(int ranks, const std::vector<std::string>& command);

/// The same for this program, with the `arguments` that follow its name.
int launch_self(int ranks, const std::vector<std::string>& arguments);

}  // namespace tessera
