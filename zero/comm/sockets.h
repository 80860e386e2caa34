#pragma once

#include <string>

// A run whose rank 0 is at a loopback address listens on loopback alone.
namespace tessera::zero {

/// A socket that listens for the ranks that look for `host`. A `port` of 0 becomes a free one.
int listen_on(const std::string& host, int& port);

/// This machine's address on the way to `host`.
std::string address_facing(const std::string& host);

/// The address that `host` has from here, in numbers.
std::string address_of(const std::string& host);

bool is_loopback(const std::string& host);

std::string host_name();

/// Equal for the ranks of one machine. Containers on different ones may have equal host names.
std::string machine_identity();

}  // namespace tessera::zero
