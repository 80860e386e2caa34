#pragma once

#include <string>
#include <vector>

// The subcommands. Each takes the arguments after its name and returns the exit status. Refused
// input is thrown as `UsageError` or `ConfigError`.
namespace tessera::command {

using Arguments = std::vector<std::string>;

int bench(const Arguments& arguments);
int check(const Arguments& arguments);
int export_checkpoint(const Arguments& arguments);
int launch(const Arguments& arguments);
int train(const Arguments& arguments);
int tune(const Arguments& arguments);

}  // namespace tessera::command
