#include "zero/comm/launch_order.h"

#include <ATen/record_function.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

namespace tessera::zero {
namespace {

struct Launches {
  std::mutex mutex;
  std::condition_variable ended;
  std::multiset<const CommStream*> streams;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};

Launches& launches() {
  static auto* const instance = new Launches;  // A world may be a global.
  return *instance;
}

std::unique_ptr<at::ObserverContext> before_function(const at::RecordFunction& function) {
  if (function.name() == at::kParamCommsCallName) BackgroundLaunch::await_others(nullptr);
  return nullptr;
}

}  // namespace

BackgroundLaunch::BackgroundLaunch(const CommStream& stream) : stream_(&stream) {
  Launches& all = launches();
  const std::lock_guard lock(all.mutex);
  // Only for so long, since a callback slows every operator. LibTorch's list of them has a lock.
  if (all.streams.empty()) {
    all.callback = at::addGlobalCallback(
        at::RecordFunctionCallback(&before_function).scopes({at::RecordScope::FUNCTION}));
  }
  all.streams.insert(stream_);
}

BackgroundLaunch::~BackgroundLaunch() {
  Launches& all = launches();
  const std::lock_guard lock(all.mutex);
  all.streams.erase(all.streams.find(stream_));
  if (all.streams.empty()) at::removeCallback(all.callback);
  all.ended.notify_all();
}

void BackgroundLaunch::await_others(const CommStream* own) {
  Launches& all = launches();
  std::unique_lock lock(all.mutex);
  all.ended.wait(lock, [&] { return all.streams.count(own) == all.streams.size(); });
}

}  // namespace tessera::zero
