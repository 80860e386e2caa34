#pragma once

#include <string>

#include "engine/model/model.h"
#include "engine/model/tensor_registry.h"
#include "zero/comm/ranks.h"

namespace tessera {

/// An embedding with `max_norm` rescales, in its forward, the rows that its batch looks up. While
/// this lives, every rank rescales the rows of all ranks' batches, as one process would.
class SharedMaxNorm {
 public:
  SharedMaxNorm(const Model& model, zero::Ranks& ranks);

  struct Table {
    const std::string* name;
    zero::Ranks* ranks;
  };

 private:
  TensorRegistry<Table> tables_;
};

}  // namespace tessera
