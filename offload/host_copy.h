#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

// Small tensors between the host and an accelerator. A plain `to` or `item` goes through pageable
// memory, which makes the host wait for all that the device has been given. These do not.
namespace tessera::offload {

/// A tensor's values on their way to the host, as the current stream leaves them. Copies share it.
class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& source);

  bool has_arrived() const;
  /// Contiguous. It synchronises only if they have not arrived, so one wait serves many copies.
  const at::Tensor& get() const;

 private:
  struct Transfer;
  std::shared_ptr<Transfer> transfer_;
};

/// `values.to(device, dtype)`. The caller may change `values` as soon as it returns.
at::Tensor upload(const at::Tensor& values, at::Device device, at::ScalarType dtype);

}  // namespace tessera::offload
