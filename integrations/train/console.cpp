#include "integrations/train/console.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/format.hpp>
#include <boost/locale/utf.hpp>
#include <cmath>
#include <iostream>
#include <sstream>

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

Progress::Progress(int64_t steps, int64_t tokens_per_step)
    : steps_(steps), tokens_per_step_(tokens_per_step), terminal_(isatty(STDOUT_FILENO) != 0) {}

Progress::~Progress() {
  if (line_open_) std::cout << std::endl;
}

void Progress::update(const StepMetrics& metrics) {
  // The first step allocates, so the second starts the mean afresh.
  const int64_t window = std::clamp<int64_t>(metrics.step - 1, 1, kSpeedWindow);
  mean_step_seconds_ += (metrics.step_seconds - mean_step_seconds_) / static_cast<double>(window);
  unshown_seconds_ += metrics.step_seconds;
  const bool milestone =
      metrics.step == 1 || metrics.step * 10 / steps_ != (metrics.step - 1) * 10 / steps_;
  if (!milestone && unshown_seconds_ < (terminal_ ? kRedrawSeconds : kLogSeconds)) return;

  unshown_seconds_ = 0;
  line_open_ = terminal_;
  std::cout << (terminal_ ? "\r\x1b[K" : "")
            << boost::format("step %d/%d  loss %.4f  lr %.2e  %.0f tokens/s  %s left") %
                   metrics.step % steps_ % metrics.loss % metrics.lr %
                   (static_cast<double>(tokens_per_step_) / mean_step_seconds_) %
                   clock_time(static_cast<double>(steps_ - metrics.step) * mean_step_seconds_)
            << (terminal_ ? "" : "\n") << std::flush;
}

std::string memory_table(std::span<const RankMemory> ranks) {
  constexpr std::array<const char*, kMemoryTiers> kTiers = {"device", "host", "nvme"};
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
      table << boost::format("%4d %-6s") % rank % kTiers[tier];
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
