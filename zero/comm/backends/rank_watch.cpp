#include "zero/comm/backends/rank_watch.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <bit>
#include <set>
#include <stdexcept>
#include <utility>

#include "tessera/error.h"

namespace tessera::zero {
namespace {

/// A rank that takes longer to answer is taken for stopped.
constexpr std::chrono::milliseconds kAnswerPatience(1000);

}  // namespace

RankWatch::RankWatch(TcpLinks& links, int rank, int size)
    : links_(links), rank_(rank), size_(size), stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw std::runtime_error("it can open no further file");
  for (int other = rank + 1; other < size; ++other) {
    if (!is_neighbour(other)) continue;
    add_line(other, links.dial(other, TcpLinks::kWatchTag));
    if (lines_.back().socket) continue;
    throw std::runtime_error("rank " + std::to_string(other) + " does not answer at " +
                             links.place_of(other) + "; GLOO_SOCKET_IFNAME chooses that address");
  }
  thread_ = std::thread([this] { run(); });
}

RankWatch::~RankWatch() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

bool RankWatch::is_neighbour(int rank) const {
  const unsigned distance = std::abs(rank - rank_);
  return std::has_single_bit(distance) || std::has_single_bit(size_ - distance);
}

void RankWatch::run() {
  pthread_setname_np(pthread_self(), "tessera-watch");
  while (true) {
    std::unique_lock lock(mutex_);
    listen();
    std::vector<pollfd> sockets = links_.incoming();
    for (const Line& line : lines_) sockets.push_back({line.socket.get(), POLLIN, 0});
    lock.unlock();
    sockets.push_back({stop_.get(), POLLIN, 0});
    // Other threads may add lines, and accept calls.
    poll(sockets.data(), sockets.size(), static_cast<int>(kNap.count()));
    if (sockets.back().revents != 0) return;
  }
}

void RankWatch::add_line(int rank, Socket socket) {
  const Line& line = lines_.emplace_back(Line{rank, std::move(socket)});
  if (news_) line.socket.send_at_once(&*news_, sizeof(Word));
}

RankWatch::Line& RankWatch::line_to(int rank, std::unique_lock<std::mutex>& lock) {
  listen();
  if (const auto found = std::ranges::find(lines_, rank, &Line::rank); found != lines_.end()) {
    return *found;
  }
  lock.unlock();
  Socket socket;
  try {
    socket = links_.dial(rank, TcpLinks::kWatchTag);
  } catch (const Error&) {
    // Without a file to spare, it cannot tell that rank from a lost one.
  }
  lock.lock();
  add_line(rank, std::move(socket));
  return lines_.back();
}

void RankWatch::listen() {
  for (auto& [rank, socket] : links_.take_watch_calls()) add_line(rank, std::move(socket));
  for (Line& line : lines_) {
    if (!line.socket) continue;
    for (Word word; line.socket.receive_at_once(&word, sizeof(word));) take(line, word);
    if (!line.socket) spread({.blame = {line.rank}, .after = exchanges_});
  }
}

void RankWatch::take(Line& line, const Word& word) {
  if (word.kind == Word::Kind::blame) return spread(word);
  if (word.kind == Word::Kind::answer) {
    answers_[line.rank] = word.blame.rank;
    return;
  }
  const Word answer{Word::Kind::answer, {waits_.empty() ? -1 : waits_.front().second}};
  line.socket.send_at_once(&answer, sizeof(answer));
}

void RankWatch::spread(const Word& word) {
  if (news_ && news_->after <= word.after) return;
  news_ = word;
  for (const Line& line : lines_) line.socket.send_at_once(&word, sizeof(word));
}

int64_t RankWatch::count_exchange() { return ++exchanges_; }

void RankWatch::note_wait(int tag, int awaited) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(waits_, tag, &std::pair<int, int>::first);
  (found != waits_.end() ? *found : waits_.emplace_back()) = {tag, awaited};
}

void RankWatch::end_wait(int tag) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waits_, [tag](const auto& each) { return each.first == tag; });
}

std::optional<Blame> RankWatch::heard(int64_t exchange) {
  const std::lock_guard lock(mutex_);
  if (news_ && news_->after < exchange) return news_->blame;
  return std::nullopt;
}

bool RankWatch::is_there(int rank) {
  std::unique_lock lock(mutex_);
  // Its neighbours would have told of its end.
  if (!news_ && !is_neighbour(rank)) return true;
  return static_cast<bool>(line_to(rank, lock).socket);
}

void RankWatch::listen_until(const std::function<bool()>& done, std::chrono::milliseconds patience,
                             std::unique_lock<std::mutex>& lock) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (listen(); !done() && std::chrono::steady_clock::now() < deadline; listen()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    lock.lock();
  }
}

Blame RankWatch::investigate(const LinkFailure& failure) {
  std::unique_lock lock(mutex_);
  Blame blame{failure.peer, failure.silent ? rank_ : -1};
  listen();
  if (!failure.silent && !has_verdict()) {
    // If it has given up, a neighbour hears why before its line ends, and the others a bit later.
    const Line& line = line_to(failure.peer, lock);
    const bool is_near = is_neighbour(failure.peer);
    listen_until([&] { return has_verdict() || (is_near && !line.socket); }, 2 * kNap, lock);
  }
  for (std::set<int> asked; failure.silent && !has_verdict();) {
    const int suspect = blame.rank;
    asked.insert(suspect);
    answers_.erase(suspect);
    const Word question{Word::Kind::question};
    const Line& line = line_to(suspect, lock);
    line.socket.send_at_once(&question, sizeof(question));
    listen_until([&] { return has_verdict() || answers_.contains(suspect) || !line.socket; },
                 kAnswerPatience, lock);
    if (!line.socket) blame.waiter = -1;
    const int next = answers_.contains(suspect) ? answers_[suspect] : -1;
    if (next < 0 || next == rank_) break;
    blame.rank = next;
    if (asked.contains(next)) break;
  }
  spread({.blame = blame});
  return news_->blame;
}

void RankWatch::give_up(bool timed_out) {
  std::unique_lock lock(mutex_);
  listen();
  if (!timed_out || news_ || waits_.empty())
    return spread({.blame = news_ ? news_->blame : Blame{rank_}});
  const int awaited = waits_.front().second;
  lock.unlock();
  investigate({awaited, /*silent=*/true});
}

}  // namespace tessera::zero
