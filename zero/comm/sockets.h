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

/// Gloo and the store's server write to sockets without MSG_NOSIGNAL, so a peer's death could end
/// this process. While this lives, such a write only fails: on this thread, and for good on the
/// threads that it starts.
class BlockSigpipe {
 public:
  BlockSigpipe();
  BlockSigpipe(const BlockSigpipe&) = delete;
  BlockSigpipe& operator=(const BlockSigpipe&) = delete;
  ~BlockSigpipe();

 private:
  bool was_blocked_;
};

}  // namespace tessera::zero
