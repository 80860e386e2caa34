#include "zero/comm/sockets.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "tessera/error.h"

namespace tessera::zero {
namespace {

struct Address {
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  /// Its host and port as numbers.
  std::pair<std::string, int> text() {
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    getnameinfo(get(), length, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
    return {host.data(), std::stoi(port.data())};
  }

  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
};

/// Prefers IPv4, which every rank then picks alike.
Address look_up(const std::string& host, int port) {
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), nullptr, &found);
  if (status != 0) {
    throw UsageError(c10::str("cannot find rank 0's machine \"", host, "\" (", gai_strerror(status),
                              "); set MASTER_ADDR to its name or address"));
  }
  const addrinfo* best = found;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (each->ai_family == AF_INET && best->ai_family != AF_INET) best = each;
  }
  Address address;
  address.length = best->ai_addrlen;
  std::memcpy(&address.storage, best->ai_addr, best->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

Address bound_to(int socket) {
  Address address;
  getsockname(socket, address.get(), &address.length);
  return address;
}

sigset_t sigpipe_alone() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGPIPE);
  return set;
}

/// Such as too many open files, which is no fault of the other rank's.
[[noreturn]] void fail_socket(const std::string& action) {
  throw Error(c10::str("cannot ", action, " (", std::strerror(errno), ")",
                       errno == EMFILE ? "; raise `ulimit -n`" : ""));
}

Socket without_delay(Socket socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return socket;
}

Socket socket_for(const Address& address) {
  Socket made(socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!made) fail_socket("open a socket");
  return without_delay(std::move(made));
}

}  // namespace

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::listening_at(const std::string& address) {
  Address own = look_up(address, 0);
  Socket made = socket_for(own);
  if (bind(made.get(), own.get(), own.length) != 0 || listen(made.get(), SOMAXCONN) != 0) {
    fail_socket("listen on " + address);
  }
  return made;
}

Socket Socket::connected_to(const std::string& address, int port,
                            std::chrono::milliseconds timeout) {
  Address target = look_up(address, port);
  Socket made = socket_for(target);
  if (connect(made.get(), target.get(), target.length) != 0 && errno != EINPROGRESS) return {};
  pollfd ready{made.get(), POLLOUT, 0};
  TEMP_FAILURE_RETRY(poll(&ready, 1, static_cast<int>(timeout.count())));
  return ready.revents == POLLOUT ? std::move(made) : Socket();
}

int Socket::port() const { return bound_to(descriptor_).text().second; }

Socket Socket::accept() const {
  Socket call(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!call && (errno == EMFILE || errno == ENFILE))
    fail_socket("accept another rank's connection");
  return call ? without_delay(std::move(call)) : Socket();
}

bool Socket::send_at_once(const void* data, size_t bytes) const {
  return *this && std::cmp_equal(send(descriptor_, data, bytes, MSG_NOSIGNAL), bytes);
}

bool Socket::receive_at_once(void* data, size_t bytes) {
  const ssize_t ready = recv(descriptor_, data, bytes, MSG_PEEK);
  if (std::cmp_equal(ready, bytes)) return recv(descriptor_, data, bytes, 0) == ready;
  // Ranks send so few bytes in one piece, so a part of them is from a stranger.
  if (ready >= 0 || (errno != EAGAIN && errno != EINTR)) *this = Socket();
  return false;
}

Door::Door(const std::string& host, int port) : host_(host), port_(port) {
  Address address = look_up(host, port);
  // Debian resolves a machine's own name to 127.0.1.1, so only these say that the run is local.
  if (!is_loopback(host)) {
    address = look_up(address.storage.ss_family == AF_INET ? "0.0.0.0" : "::", port);
  }
  socket_ = socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  if (setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(socket_, address.get(), address.length) != 0) {
    refuse();
  }
  port_ = bound_to(socket_).text().second;
}

Door::~Door() {
  if (socket_ >= 0) close(socket_);
}

int Door::open() {
  if (listen(socket_, SOMAXCONN) != 0) refuse();
  return std::exchange(socket_, -1);
}

void Door::refuse() {
  const std::string cause = std::strerror(errno);
  close(std::exchange(socket_, -1));
  throw UsageError(c10::str("rank 0 cannot listen on ", host_, ":", port_, " (", cause,
                            "); set MASTER_PORT to a free port"));
}

std::string address_facing(const std::string& host) {
  Address target = look_up(host, 1);
  // Connecting a datagram socket sends nothing. It only picks the route.
  const int probe = socket(target.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const auto close_probe = c10::make_scope_exit([probe] { close(probe); });
  if (connect(probe, target.get(), target.length) != 0) {
    throw UsageError(c10::str("no route to rank 0's machine \"", host, "\" (", std::strerror(errno),
                              "); check MASTER_ADDR, or set GLOO_SOCKET_IFNAME"));
  }
  return bound_to(probe).text().first;
}

std::string address_of(const std::string& host) { return look_up(host, 0).text().first; }

std::string address_of_interface(const std::string& name) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) fail_socket("list the network interfaces");
  const auto free_all = c10::make_scope_exit([all] { freeifaddrs(all); });
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
      if (each->ifa_name != name || each->ifa_addr == nullptr ||
          each->ifa_addr->sa_family != family)
        continue;
      Address address;
      address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      std::memcpy(&address.storage, each->ifa_addr, address.length);
      return address.text().first;
    }
  }
  throw UsageError("GLOO_SOCKET_IFNAME names \"" + name +
                   "\", which is no network interface with an address; correct it, or unset it");
}

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

std::string host_name() {
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return host_name() + "/" + boot;
}

std::string loopback_identity() {
  std::error_code unknown;
  return machine_identity() + "/" +
         std::filesystem::read_symlink("/proc/self/ns/net", unknown).string();
}

BlockSigpipe::BlockSigpipe() {
  const sigset_t sigpipe = sigpipe_alone();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
  was_blocked_ = sigismember(&before, SIGPIPE) == 1;
}

BlockSigpipe::~BlockSigpipe() {
  if (was_blocked_) return;
  const sigset_t sigpipe = sigpipe_alone();
  const timespec at_once{};
  TEMP_FAILURE_RETRY(sigtimedwait(&sigpipe, nullptr, &at_once));  // Discards one that is pending.
  pthread_sigmask(SIG_UNBLOCK, &sigpipe, nullptr);
}

}  // namespace tessera::zero
