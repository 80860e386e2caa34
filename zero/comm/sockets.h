#pragma once

#include <string>

// A run whose rank 0 is at a loopback address listens on loopback alone.
namespace tessera::zero {

inline constexpr const char* kLoopback = "127.0.0.1";

/// A port for the ranks that look for `host`. It is closed to them, and to all else, until `open`.
class Door {
 public:
  /// A `port` of 0 stands for a free one.
  Door(const std::string& host, int port);
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;
  ~Door();

  int port() const { return port_; }
  /// Returns the listening socket, which is then the caller's.
  int open();

 private:
  [[noreturn]] void refuse();

  std::string host_;
  int port_;
  int socket_ = -1;
};

/// This machine's address on the way to `host`.
std::string address_facing(const std::string& host);

/// The address that `host` has from here, in numbers.
std::string address_of(const std::string& host);

bool is_loopback(const std::string& host);

std::string host_name();

/// Equal for the processes of one machine. Containers on different ones may have equal host names.
std::string machine_identity();

/// Equal for processes that reach each other on loopback.
std::string loopback_identity();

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
