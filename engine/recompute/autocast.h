#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace tessera {

/// While it lives, this thread autocasts to `dtype` on one kind of device, or not at all if `dtype`
/// is empty. With `cache`, each weight is cast once; the copies go when the outermost scope ends.
class AutocastScope {
 public:
  AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype, bool cache);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType outer_dtype_;
  bool outer_cache_;
};

}  // namespace tessera
