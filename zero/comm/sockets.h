#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <utility>

// A run whose rank 0 is at a loopback address listens on loopback alone.
namespace tessera::zero {

inline constexpr const char* kLoopback = "127.0.0.1";

/// Owns a file descriptor, which forked children do not keep past an `exec`. No call raises
/// SIGPIPE.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  Socket(const Socket&) = delete;
  ~Socket();

  /// On a port that the system picks.
  static Socket listening_at(const std::string& address);
  /// Not open if the other end refuses, or does not answer in time.
  static Socket connected_to(const std::string& address, int port,
                             std::chrono::milliseconds timeout);

  explicit operator bool() const { return descriptor_ >= 0; }
  int get() const { return descriptor_; }
  int port() const;

  // These do not wait.
  /// Not open if no call is waiting.
  Socket accept() const;
  /// For a few bytes. Returns whether they have gone.
  bool send_at_once(const void* data, size_t bytes) const;
  /// Takes all of them or none, and closes itself if the other end has closed or sent too few.
  bool receive_at_once(void* data, size_t bytes);

 private:
  int descriptor_ = -1;
};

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

/// That of a network interface, such as eth0. Throws `UsageError` if it has none.
std::string address_of_interface(const std::string& name);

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
