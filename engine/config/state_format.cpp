#include "engine/config/state_format.h"

namespace tessera::config {
namespace {

/// `flag` is DeepSpeed's way to ask for 16 bits.
int bits_at(const Cursor& own, const Cursor& flag, bool flag_counts, Findings& findings) {
  if (!flag_counts && flag.flag()) findings.idle(flag);
  const bool asks_for_16 = flag_counts && flag.flag();
  if (!own.present()) return asks_for_16 ? 16 : 32;
  if (asks_for_16 && own.integer() != 16) {
    findings.error(flag, "means 16 bits, and " + own.path() + " is " + brief(own.node()) +
                             "; remove one of them");
  }
  return static_cast<int>(own.integer());
}

}  // namespace

void read_state_format(const Cursor& root, PrecisionSettings& precision, Findings& findings) {
  const bool mixed = precision.weights != Dtype::fp32;
  const Cursor masters = root["tessera"]["master_bits"];
  const Cursor masters_and_gradients = precision.weights == Dtype::fp16
                                           ? root["fp16"]["fp16_master_weights_and_grads"]
                                           : root["bf16"]["bf16_master_weights_and_grads"];
  const Cursor unused = precision.weights == Dtype::fp16
                            ? root["bf16"]["bf16_master_weights_and_grads"]
                            : root["fp16"]["fp16_master_weights_and_grads"];
  if (unused.flag()) findings.idle(unused);
  precision.state = {
      .master_bits = bits_at(masters, masters_and_gradients, mixed, findings),
      .moment_bits = bits_at(root["tessera"]["moment_bits"], root["bf16"]["bf16_optimizer_states"],
                             precision.weights == Dtype::bf16, findings)};
  if (mixed && masters_and_gradients.flag() && !root["data_types"]["grad_accum_dtype"].present()) {
    precision.accumulation = precision.weights;
  }
  if (mixed || precision.state.master_bits == 32) return;
  precision.state.master_bits = 32;
  if (root["bf16"]["enabled"].node().is_guess || root["fp16"]["enabled"].node().is_guess) return;
  findings.error(masters,
                 "needs 16-bit weights, since fp32 weights are their own masters; enable "
                 "bf16 or fp16, or remove it");
}

std::optional<std::string> obstacle_to(kernels::StateFormat format, const std::string& optimizer,
                                       const kernels::Rule* rule) {
  const auto refusal = [&](const char* key, int bits, const char* cause) {
    return "tessera." + (key + (" " + std::to_string(bits))) + " cannot work with " + optimizer +
           ", " + cause +
           "; remove the key that asks for it, or use Adam or AdamW without amsgrad, Lion or SGD";
  };
  constexpr const char* kNotFused = "whose update tessera does not fuse";
  if (rule == nullptr && format.master_bits != 32) {
    return refusal("master_bits", format.master_bits, kNotFused);
  }
  if (format.moment_bits == 32 || (rule != nullptr && kernels::state_spec(*rule).are_moments)) {
    return std::nullopt;
  }
  return refusal("moment_bits", format.moment_bits,
                 rule == nullptr ? kNotFused : "whose state would gather the rounding errors");
}

}  // namespace tessera::config
