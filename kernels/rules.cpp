#include "kernels/rules.h"

#include <algorithm>

namespace tessera::kernels {
namespace {

const char* named_if(bool kept, const char* name) { return kept ? name : nullptr; }

StateSpec spec_of(const Adam& rule) {
  return {.names = {"exp_avg", "exp_avg_sq", named_if(rule.amsgrad, "max_exp_avg_sq")},
          .are_moments = !rule.amsgrad};
}
StateSpec spec_of(const Sgd& rule) {
  return {.names = {named_if(rule.momentum != 0, "momentum_buffer")}, .are_moments = true};
}
StateSpec spec_of(const Lion& /*rule*/) { return {.names = {"exp_avg"}, .are_moments = true}; }
StateSpec spec_of(const Adagrad& /*rule*/) { return {.names = {"sum"}}; }
StateSpec spec_of(const RmsProp& rule) {
  return {.names = {"square_avg", named_if(rule.momentum > 0, "momentum_buffer"),
                    named_if(rule.centered, "grad_avg")}};
}

}  // namespace

int StateSpec::buffers() const {
  return kStateSlots - static_cast<int>(std::ranges::count(names, nullptr));
}

StateSpec state_spec(const Rule& rule) {
  return std::visit([](const auto& held) { return spec_of(held); }, rule);
}

}  // namespace tessera::kernels
