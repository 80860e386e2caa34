#include "offload/lost_writes.h"

#include <algorithm>
#include <utility>

namespace tessera::offload {
namespace {

auto lives_with(Written what) {
  return [what](const std::weak_ptr<const Written>& target) {
    const LostWrites::Target held = target.lock();
    return held && *held == what;
  };
}

}  // namespace

struct LostWrites::Owed {
  Owed(LostWrites& owner, const Target& to) : losses(owner), target(to) {}
  Owed(const Owed&) = delete;
  Owed& operator=(const Owed&) = delete;
  ~Owed() {
    if (done) return;
    const std::lock_guard lock(losses.mutex_);
    losses.targets_.push_back(target);
  }

  LostWrites& losses;
  std::weak_ptr<const Written> target;
  bool done = false;
};

std::function<void()> LostWrites::watch(const Target& target, std::function<void()> write) {
  return [owed = std::make_shared<Owed>(*this, target), write = std::move(write)] {
    write();
    owed->done = true;
  };
}

bool LostWrites::has(Written what) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(targets_, lives_with(what));
}

void LostWrites::forget(Written what) {
  const std::lock_guard lock(mutex_);
  std::erase_if(targets_, lives_with(what));
}

}  // namespace tessera::offload
