#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "zero/comm/backends/tcp_links.h"

// Note [Who is to blame]
// A rank waits for only a few others, which may be waiting themselves. So that each still names the
// rank that is the cause, a thread of every rank keeps a connection to its *neighbours*: those at a
// power of two from it, which are also its partners in a control exchange.
// - A rank that gives up first tells its neighbours whom it blames, and they pass that on.
// - A rank whose time-out has passed asks the one that it waits for whom that waits for, and so on,
//   until one waits for none or does not answer.
// - A rank may end at any time after its last exchange. But it cannot have finished a control
//   exchange that a neighbour had not begun by then, so that neighbour passes on how many it had.
namespace tessera::zero {

/// A rank that the others have to do without.
struct Blame {
  int32_t rank = 0;
  /// The rank whose time-out has passed, or -1 if the other one has ended or failed.
  int32_t waiter = -1;
};

/// See Note [Who is to blame]. Thread-safe.
class RankWatch {
 public:
  /// Throws `std::runtime_error` if a neighbour cannot be reached.
  RankWatch(TcpLinks& links, int rank, int size);
  RankWatch(const RankWatch&) = delete;
  RankWatch& operator=(const RankWatch&) = delete;
  ~RankWatch();

  /// Returns the number of the control exchange that this rank begins.
  int64_t count_exchange();
  /// While it waits under `tag` for so long that others may ask.
  void note_wait(int tag, int awaited);
  void end_wait(int tag);

  /// Why the control exchange of this number cannot end, as far as this rank has heard. Any other
  /// exchange has the number 0.
  std::optional<Blame> heard(int64_t exchange);
  /// False once that rank's process has ended.
  bool is_there(int rank);

  /// The cause of a failure of this rank's. It may take a second to find.
  Blame investigate(const LinkFailure& failure);
  /// Tells all ranks that this one gives up, unless they are being told of another. If it has
  /// `timed_out` in a library, or if a rank has ended, the cause is likely to be that other one.
  void give_up(bool timed_out);

 private:
  struct Word {
    enum class Kind : int32_t { blame, question, answer };

    Kind kind = Kind::blame;
    Blame blame = {};  ///< In an answer, the rank that the sender waits for, or -1.
    int32_t unused = 0;
    /// It holds for the control exchanges after this one, and with -1 for every exchange.
    int64_t after = -1;
  };
  struct Line {
    int rank;
    Socket socket;  ///< Not open once that rank has ended.
  };

  void run();
  bool is_neighbour(int rank) const;
  /// Dials it if there is no line yet.
  Line& line_to(int rank, std::unique_lock<std::mutex>& lock);
  void add_line(int rank, Socket socket);
  void listen();
  void take(Line& line, const Word& word);
  void spread(const Word& word);
  /// Listens until `done`, for `patience` at most.
  void listen_until(const std::function<bool()>& done, std::chrono::milliseconds patience,
                    std::unique_lock<std::mutex>& lock);
  bool has_verdict() const { return news_ && news_->after < 0; }

  TcpLinks& links_;
  int rank_;
  int size_;
  std::atomic<int64_t> exchanges_ = 0;
  std::mutex mutex_;
  std::deque<Line> lines_;
  std::vector<std::pair<int, int>> waits_;  ///< The tag and the rank, the longest first.
  std::map<int, int> answers_;
  std::optional<Word> news_;  ///< Of all that it has heard, what holds from the earliest on.
  Socket stop_;
  std::thread thread_;
};

}  // namespace tessera::zero
