#include "engine/recompute/autocast.h"

#include <ATen/autocast_mode.h>

namespace tessera {

AutocastScope::AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype,
                             bool cache)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      outer_dtype_(at::autocast::get_autocast_dtype(device)),
      outer_cache_(at::autocast::is_autocast_cache_enabled()) {
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  at::autocast::set_autocast_dtype(device, dtype.value_or(outer_dtype_));
  at::autocast::set_autocast_cache_enabled(cache);
  at::autocast::increment_nesting();
}

AutocastScope::~AutocastScope() {
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_cache_enabled(outer_cache_);
  at::autocast::set_autocast_dtype(device_, outer_dtype_);
  at::autocast::set_autocast_enabled(device_, was_enabled_);
}

}  // namespace tessera
