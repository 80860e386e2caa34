// An event file is a run of TFRecords, each holding one `Event` of TensorBoard's event.proto.

#include "engine/monitor/tensorboard.h"

#include <unistd.h>

#include <array>
#include <bit>
#include <chrono>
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
std::string file_name() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const int64_t microseconds =
      std::chrono::duration_cast<std::chrono::microseconds>(since_epoch()).count();
  std::string time = std::to_string(microseconds);
  time.insert(time.size() - 6, ".");
  return "events.out.tfevents." + time + '.' + host.data() + '.' + std::to_string(getpid());
}

}  // namespace

TensorBoardMonitor::TensorBoardMonitor(const std::filesystem::path& folder)
    : FileMonitor(folder, "tensorboard"), file_(this->folder() / file_name()) {}

void TensorBoardMonitor::write(std::span<const Measurement> measurements) {
  std::string records;
  std::error_code missing;
  if (std::filesystem::file_size(file_, missing) == 0 || missing) {
    records = record_of(event_at(0).text(kFileVersion, "brain.Event:2"));
  }
  std::optional<int64_t> resumed_at = resumed_at_;
  for (const Measurement& each : measurements) {
    if (resumed_at && each.samples > *resumed_at) {
      // A start hides what came before it from its step on, but some readers skip their first.
      const std::string start = record_of(
          event_at(*resumed_at + 1).part(kSessionLog, Message().integer(kStatus, kStatusStart)));
      records.append(start).append(start);
      resumed_at.reset();
    }
    const Message value =
        Message().text(kTag, each.name).real(kSimpleValue, static_cast<float>(each.value));
    records += record_of(event_at(each.samples).part(kSummary, Message().part(kValue, value)));
  }
  append_to(file_, records);
  resumed_at_ = resumed_at;
}

}  // namespace tessera::monitor
