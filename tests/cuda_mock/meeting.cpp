#include "tests/cuda_mock/meeting.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <functional>

#include "tests/cuda_mock/mock.h"

namespace mock {
namespace {

constexpr int kPatienceSeconds = 120;

struct Arrival {
  int64_t rank;
  Word word;
};

class Socket {
 public:
  explicit Socket(int file = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) : file_(file) {
    const timeval patience{kPatienceSeconds, 0};
    setsockopt(file_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(file_); }

  int file() const { return file_; }
  bool write(const void* data, ssize_t bytes) const {
    return TEMP_FAILURE_RETRY(send(file_, data, bytes, MSG_NOSIGNAL)) == bytes;
  }
  bool read(void* data, ssize_t bytes) const {
    return TEMP_FAILURE_RETRY(recv(file_, data, bytes, 0)) == bytes;
  }

 private:
  int file_;
};

/// It is abstract, so that not even a killed process leaves a file behind.
sockaddr_un address_of(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "cuda-mock-%zx",
           std::hash<std::string>()(name));
  return address;
}

bool host(const sockaddr* address, std::vector<Word>& words) {
  const Socket door;
  if (bind(door.file(), address, sizeof(sockaddr_un)) != 0) return false;
  if (listen(door.file(), SOMAXCONN) != 0) return false;
  std::deque<Socket> guests;
  while (guests.size() + 1 < words.size()) {
    const int file = TEMP_FAILURE_RETRY(accept4(door.file(), nullptr, nullptr, SOCK_CLOEXEC));
    Arrival arrival{};
    if (!guests.emplace_back(file).read(&arrival, sizeof(arrival))) return false;
    words.at(arrival.rank) = arrival.word;
  }
  for (const Socket& guest : guests) guest.write(words.data(), words.size() * sizeof(Word));
  return true;
}

bool visit(const sockaddr* address, const Arrival& arrival, std::vector<Word>& words) {
  const Socket line;
  const double deadline = now() + kPatienceSeconds;
  while (connect(line.file(), address, sizeof(sockaddr_un)) != 0) {
    if (now() > deadline) return false;
    sleep_until(now() + 0.002);
  }
  return line.write(&arrival, sizeof(arrival)) &&
         line.read(words.data(), words.size() * sizeof(Word));
}

}  // namespace

std::vector<Word> meet(const std::string& name, int size, int rank, Word own) {
  const sockaddr_un place = address_of(name);
  const auto* address = reinterpret_cast<const sockaddr*>(&place);
  std::vector<Word> words(size, own);
  const bool met = rank == 0 ? host(address, words) : visit(address, {rank, own}, words);
  return met ? words : std::vector<Word>();
}

}  // namespace mock
