#include "integrations/command/train/console.h"

#include <unistd.h>

#include <algorithm>
#include <boost/format.hpp>
#include <boost/locale/utf.hpp>
#include <cmath>
#include <iostream>
#include <sstream>
#include <utility>

#include "offload/memory_names.h"

namespace tessera::training {
namespace {

constexpr double kRedrawSeconds = 0.1;
constexpr double kLogSeconds = 60;
/// Roughly how many recent steps the speed is a mean over.
constexpr int64_t kSpeedWindow = 50;

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  return str(boost::format("%d:%02d:%02d") % (whole / 3600) % (whole / 60 % 60) % (whole % 60));
}

boost::format mebibytes(int64_t bytes) {
  return boost::format("%11.1f") % (static_cast<double>(bytes) / (1 << 20));
}

bool is_printable(uint32_t point) {
  if (point < 0xa0) return point == '\n' || point == '\t' || (point >= ' ' && point < 0x7f);
  return boost::locale::utf::is_valid_codepoint(point);
}

}  // namespace

Progress::Progress(int64_t steps) : steps_(steps), terminal_(isatty(STDOUT_FILENO) != 0) {}

Progress::~Progress() {
  if (line_open_) std::cout << std::endl;
}

void Progress::update(const StepReport& report) {
  // The first step allocates, so the second starts the means afresh.
  const auto window = static_cast<double>(std::clamp<int64_t>(updates_++, 1, kSpeedWindow));
  mean_step_seconds_ += (report.step_seconds - mean_step_seconds_) / window;
  mean_tokens_ += (report.weight - mean_tokens_) / window;
  unshown_seconds_ += report.step_seconds;
  const bool milestone =
      updates_ == 1 || report.step * 10 / steps_ != (report.step - 1) * 10 / steps_;
  if (!milestone && unshown_seconds_ < (terminal_ ? kRedrawSeconds : kLogSeconds)) return;

  unshown_seconds_ = 0;
  line_open_ = terminal_;
  const auto steps_left = static_cast<double>(std::max<int64_t>(0, steps_ - report.step));
  std::cout << (terminal_ ? "\r\x1b[K" : "")
            << boost::format("step %d/%d  loss %.4f  lr %.2e  %.0f tokens/s  %s left") %
                   report.step % steps_ % report.loss % report.lr %
                   (mean_tokens_ / mean_step_seconds_) % clock_time(steps_left * mean_step_seconds_)
            << (terminal_ ? "" : "\n") << std::flush;
}

void Progress::say(const std::string& line) {
  std::cout << (std::exchange(line_open_, false) ? "\r\x1b[K" : "") << line << std::endl;
}

std::string memory_table(std::span<const RankMemory> ranks) {
  std::ostringstream table;
  table << "Peak memory in MiB (RSS is the whole process, with LibTorch and activations):\n"
           "rank tier      weights  gradients    masters  optimizer   gathered    buffers        "
           "RSS\n";
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto& use = ranks[rank].engine.use;
    for (size_t tier = 0; tier < kMemoryTiers; ++tier) {
      const bool host = static_cast<MemoryTier>(tier) == MemoryTier::host;
      const auto used = [&](const auto& kind) { return kind[tier].peak_bytes > 0; };
      if (!host && std::none_of(use.begin(), use.end(), used)) continue;
      table << boost::format("%4d %-6s") % rank % offload::kTierNames.at(tier);
      for (const auto& kind : use) table << mebibytes(kind[tier].peak_bytes);
      if (host) table << mebibytes(ranks[rank].peak_rss_bytes);
      table << '\n';
    }
  }
  return table.str();
}

std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const char* end = bytes.begin();
    if (is_printable(boost::locale::utf::utf_traits<char>::decode(end, bytes.end()))) {
      text.append(bytes.begin(), end);
      bytes.remove_prefix(end - bytes.begin());
    } else {
      text += str(boost::format("\\x%02x") % int{static_cast<uint8_t>(bytes.front())});
      bytes.remove_prefix(1);
    }
  }
  return text;
}

}  // namespace tessera::training
