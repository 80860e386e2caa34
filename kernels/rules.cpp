#include "kernels/rules.h"

#include <algorithm>

namespace tessera::kernels {
namespace {

using StateNames = std::array<const char*, kStateSlots>;

const char* named_if(bool kept, const char* name) { return kept ? name : nullptr; }

StateNames state_names(const Adam& rule) {
  return {"exp_avg", "exp_avg_sq", named_if(rule.amsgrad, "max_exp_avg_sq")};
}
StateNames state_names(const Sgd& rule) {
  return {named_if(rule.momentum != 0, "momentum_buffer")};
}
StateNames state_names(const Lion& /*rule*/) { return {"exp_avg"}; }
StateNames state_names(const Adagrad& /*rule*/) { return {"sum"}; }
StateNames state_names(const RmsProp& rule) {
  return {"square_avg", named_if(rule.momentum > 0, "momentum_buffer"),
          named_if(rule.centered, "grad_avg")};
}

}  // namespace

int StateSpec::buffers() const {
  return kStateSlots - static_cast<int>(std::ranges::count(names, nullptr));
}

StateSpec state_spec(const Rule& rule) {
  return {std::visit([](const auto& held) { return state_names(held); }, rule)};
}

}  // namespace tessera::kernels
