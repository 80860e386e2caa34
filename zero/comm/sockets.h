#pragma once

#include <string>

// A run whose rank 0 is at a loopback address listens on loopback alone.
namespace tessera::zero {

/// A socket that listens for the ranks that look for `host`. A `port` of 0 becomes a free one.
int listen_on(const std::string& host, int& port);

/// This machine's address on the way to `host`.
std::string address_facing(const std::string& host);

std::string host_name();

}  // namespace tessera::zero
