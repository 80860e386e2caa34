#pragma once

namespace tessera::trainer {

/// While any lives, LibTorch uses only kernels that give the same bits in every run, and throws for
/// an operator that has none. These settings are the whole process's; the last one puts them back.
class Determinism {
 public:
  Determinism();
  Determinism(const Determinism&) = delete;
  Determinism& operator=(const Determinism&) = delete;
  ~Determinism();
};

}  // namespace tessera::trainer
