// An event file is a run of TFRecords, each holding one `Event` of TensorBoard's event.proto.

#include "engine/monitor/tensorboard.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <fstream>
#include <string>

namespace tessera::monitor {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

/// A protocol buffer message, written field by field.
class Message {
 public:
  Message& integer(int field, int64_t value) { return add(field, 0, varint(value)); }
  Message& real(int field, double value) { return add(field, 1, bytes_of(value)); }
  Message& text(int field, const std::string& value) {
    return add(field, 2, varint(value.size()) + value);
  }
  Message& real(int field, float value) { return add(field, 5, bytes_of(value)); }
  Message& part(int field, const Message& value) { return text(field, value.bytes_); }

  const std::string& bytes() const { return bytes_; }

 private:
  static std::string varint(uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    return bytes + static_cast<char>(value);
  }

  Message& add(int field, int wire_type, const std::string& payload) {
    bytes_ += varint(field << 3 | wire_type) + payload;
    return *this;
  }

  std::string bytes_;
};

// The fields of Event, Summary, Summary.Value and SessionLog.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kValue = 1;
constexpr int kTag = 1, kSimpleValue = 2;
constexpr int kStatus = 1;
constexpr int kStatusStart = 1;

std::chrono::duration<double> since_epoch() {
  return std::chrono::system_clock::now().time_since_epoch();
}

Message event_at(int64_t step) {
  return Message().real(kWallTime, since_epoch().count()).integer(kStep, step);
}

std::string checked(const std::string& bytes) {
  constexpr uint32_t kMaskDelta = 0xA282EAD8;
  return bytes + bytes_of<uint32_t>(std::rotr(checksum_of(bytes), 15) + kMaskDelta);
}

std::string record_of(const Message& event) {
  return checked(bytes_of<uint64_t>(event.bytes().size())) + checked(event.bytes());
}

/// Readers take a folder's files in the order of their names, hence the microseconds.
std::string file_name(const std::string& writer) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const int64_t microseconds =
      std::chrono::duration_cast<std::chrono::microseconds>(since_epoch()).count();
  std::string time = std::to_string(microseconds);
  time.insert(time.size() - 6, ".");
  return "events.out.tfevents." + time + '.' + host.data() + '.' + std::to_string(getpid()) + '.' +
         writer;
}

/// Gives `visit` the step of each event in a file, and the number of the field after that.
void scan_events(const std::filesystem::path& path, const auto& visit) {
  constexpr size_t kLengthBytes = 8, kChecksumBytes = 4, kTimeBytes = 9, kStepBytes = 11;
  std::ifstream file(path, std::ios::binary);
  for (uint64_t length = 0; file.read(reinterpret_cast<char*>(&length), kLengthBytes);) {
    std::array<unsigned char, kTimeBytes + kStepBytes + 1> head{};
    const uint64_t wanted = std::min<uint64_t>(length, head.size());
    file.ignore(kChecksumBytes).read(reinterpret_cast<char*>(head.data()), wanted);
    if (!file || length > INT32_MAX) return;
    file.ignore(length - wanted + kChecksumBytes);
    size_t at = kTimeBytes;
    uint64_t step = 0;
    if (head[at] >> 3 == kStep) {
      for (int shift = 0; shift < 64; shift += 7) {
        step |= uint64_t{head[++at] & 0x7FU} << shift;
        if (head[at] < 0x80) break;
      }
      ++at;
    }
    visit(static_cast<int64_t>(step), head[at] >> 3);
  }
}

}  // namespace

TensorBoardMonitor::TensorBoardMonitor(const std::filesystem::path& folder,
                                       const std::string& writer)
    : FileMonitor(folder, "tensorboard", writer), file_(this->folder() / file_name(writer)) {}

bool TensorBoardMonitor::would_hide_others(const Origin& origin) const {
  const auto lock = journal().lock();
  const std::set<std::string> superseded = journal().read(origin).superseded;
  int64_t last_shown = 0;
  for (const std::filesystem::path& path : files::entries_of(folder())) {
    const std::string name = path.filename();
    if (name.find("tfevents") == std::string::npos || !is_regular_file(path)) continue;
    const bool stays = !superseded.contains(name.substr(name.rfind('.') + 1));
    scan_events(path, [&](int64_t step, int field) {
      if (field == kSessionLog && step > 0) last_shown = std::min(last_shown, step - 1);
      if (field == kSummary && stays) last_shown = std::max(last_shown, step);
    });
  }
  return last_shown > origin.samples;
}

void TensorBoardMonitor::write(std::span<const Measurement> measurements) {
  std::string records;
  std::error_code missing;
  if (std::filesystem::file_size(file_, missing) == 0 || missing) {
    records = record_of(event_at(0).text(kFileVersion, "brain.Event:2"));
  }
  const Origin* origin = passed_by(measurements);
  if (origin != nullptr && !would_hide_others(*origin)) {
    // A start hides all that came before it from its step on, but some readers skip their first.
    const std::string start = record_of(
        event_at(origin->samples + 1).part(kSessionLog, Message().integer(kStatus, kStatusStart)));
    records.append(start).append(start);
  }
  for (const Measurement& each : measurements) {
    const Message value =
        Message().text(kTag, each.name).real(kSimpleValue, static_cast<float>(each.value));
    records += record_of(event_at(each.samples).part(kSummary, Message().part(kValue, value)));
  }
  append_to(file_, records);
  if (origin != nullptr) forget_origin();
}

}  // namespace tessera::monitor
