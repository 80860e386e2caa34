#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "offload/stream.h"

// Note [The model's streams]
// A model may compute on several streams, and autograd runs each node on the stream of its forward.
// So the stream that is current when a collective is issued need not be the one that wrote its
// gradients, or that still reads the memory which it fills. Whoever sees such work notes its
// stream. A model with one stream pays no event for this.
namespace tessera::offload {

/// None on the CPU.
inline std::optional<c10::Stream> current_stream(c10::Device device) {
  if (device.is_cpu()) return {};
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Once `tensor` is freed, its memory is not reused before what `stream` has been given by then.
inline void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

/// A few streams, each once.
class StreamSet {
 public:
  /// Returns whether it is new here. The CPU has none.
  bool add_current(c10::Device device) {
    const std::optional<c10::Stream> stream = current_stream(device);
    if (!stream || std::ranges::count(streams_, *stream) > 0) return false;
    streams_.push_back(*stream);
    return true;
  }
  void clear() { streams_.clear(); }

  /// The end of what each has been given so far, but for the current one.
  std::vector<Event> events_of_others() const {
    std::vector<Event> events;
    for (const c10::Stream& stream : streams_) {
      if (stream == current_stream(stream.device())) continue;
      const c10::StreamGuard on_it(stream);
      events.push_back(Event::now(stream.device()));
    }
    return events;
  }

 private:
  c10::SmallVector<c10::Stream, 2> streams_;
};

}  // namespace tessera::offload
