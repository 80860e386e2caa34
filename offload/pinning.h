#pragma once

#include <c10/core/Device.h>

#include "offload/host/pages.h"

namespace tessera::offload {

/// Host pages near `accelerator`, locked so that it can copy them while the host goes on.
class PinnedPages {
 public:
  PinnedPages(int64_t bytes, c10::Device accelerator);
  PinnedPages(const PinnedPages&) = delete;
  PinnedPages& operator=(const PinnedPages&) = delete;
  /// Waits for a GPU, whose copies an exception may have left under way.
  ~PinnedPages();

  std::byte* data() { return pages_.data(); }
  int64_t size() const { return pages_.size(); }
  bool locked() const { return locked_; }

 private:
  Pages pages_;
  c10::Device accelerator_;
  bool locked_ = false;
};

}  // namespace tessera::offload
