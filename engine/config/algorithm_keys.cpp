// The "params" of each built-in optimizer and scheduler. algorithms.cpp reads them.
#include "engine/config/key.h"

namespace tessera::config {
namespace declare {
namespace {

Key amount(const char* name, double fallback, const char* help = "") {
  return number(name, help).at_least(0).otherwise(fallback);
}

Key betas(double first, double second) {
  return key(Type::pair, "betas").at_least(0).below(1).otherwise({first, second});
}

Key variant(const char* name, const char* help, std::initializer_list<std::vector<Key>> parts) {
  Key declared = section(name, help, {});
  for (const std::vector<Key>& part : parts) {
    declared.children.insert(declared.children.end(), part.begin(), part.end());
  }
  return declared.strict();
}

Key optimizer(const char* name, const char* help, const std::vector<Key>& own) {
  return variant(
      name, help,
      {own,
       {amount("weight_decay", 0), flag("maximize", false),
        key(Type::anything, "max_grad_norm", "the top-level gradient_clipping takes its place")
            .unsupported(),
        flag("torch_adam", false).harmless(), flag("set_grad_none", true).harmless(),
        flag("foreach", false).harmless(), flag("fused", false).harmless(),
        flag("capturable", false).idle(), flag("differentiable", false).idle(),
        flag("fp32_optimizer_states", true).idle()}});
}

std::vector<Key> adam_params(const Key& last) {
  return {amount("lr", 1e-3),     betas(0.9, 0.999),
          amount("eps", 1e-8),    flag("bias_correction", true),
          flag("amsgrad", false), last};
}

Key muon() {
  return optimizer(
      "Muon", "Orthogonalised momentum for matrices, and AdamW for the rest.",
      {number("lr", "Sets both rates.").at_least(0),
       number("muon_lr", "The rate of matrices. Unset, `lr` or else 0.02.").at_least(0),
       number("adam_lr", "The rate of the rest. Unset, `lr` or else 3e-4.").at_least(0),
       amount("momentum", 0.95).below(1),
       text("ns_method", "Both give the same update.")
           .among({{"gram"}, {"standard"}})
           .otherwise("gram"),
       betas(0.9, 0.95), amount("eps", 1e-10),
       flag("adam_w_mode", true, "If false, adds the decay of the rest to their gradient.")});
}

Key lacking_optimizer(const char* name, const char* why) {
  return section(name, why, {}).unsupported();
}

std::vector<Key> optimizers() {
  constexpr const char* kOneBit = "tessera has no 1-bit communication";
  constexpr const char* kMup = "tessera has no muP optimizers";
  return {
      optimizer("Adam", "As in DeepSpeed, its decay is AdamW's by default.",
                adam_params(flag("adam_w_mode", true, "If false, adds decay to the gradient."))),
      optimizer("AdamW", "", adam_params(flag("adam_w_mode", true).idle())),
      optimizer("SGD", "",
                {amount("lr", 1e-3), amount("momentum", 0), number("dampening").otherwise(0),
                 flag("nesterov", false)}),
      optimizer("Lion", "", {amount("lr", 1e-3), betas(0.9, 0.999)}),
      optimizer("Adagrad", "",
                {amount("lr", 1e-2), amount("lr_decay", 0), amount("initial_accumulator_value", 0),
                 amount("eps", 1e-10), flag("amsgrad", false).idle()}),
      optimizer("RMSprop", "",
                {amount("lr", 1e-2), amount("alpha", 0.99), amount("eps", 1e-8),
                 amount("momentum", 0), flag("centered", false)}),
      optimizer("Lamb", "Adam with a trust ratio for each tensor.",
                {amount("lr", 1e-3), betas(0.9, 0.999), amount("eps", 1e-8),
                 flag("bias_correction", true), flag("eps_inside_sqrt", false),
                 amount("max_coeff", 10, "The largest trust ratio."),
                 amount("min_coeff", 0.01, "The smallest trust ratio."),
                 flag("amsgrad", false, "Lamb has no AMSGrad variant").unsupported()}),
      muon().with(&Key::unknown, Unknown::warning),
      lacking_optimizer("OneBitAdam", kOneBit),
      lacking_optimizer("OneBitLamb", kOneBit),
      lacking_optimizer("ZeroOneAdam", kOneBit),
      lacking_optimizer("MuAdam", kMup),
      lacking_optimizer("MuAdamW", kMup),
      lacking_optimizer("MuSGD", kMup)};
}

Key rates(const char* name, const char* help = "") {
  return key(Type::per_group, name, help).at_least(0);
}

Key steps(const char* name, const char* help = "") { return integer(name, help).at_least(1); }

std::vector<Key> deepspeed_schedulers() {
  const std::vector<Key> start = {
      integer("last_batch_iteration", "Starts one update after this one, counted from 0.")
          .at_least(-1)
          .at_most(1e15)
          .otherwise(-1)};
  const std::vector<Key> warmup = {
      steps("warmup_num_steps", "The length of the rise; 1 counts as 2.").otherwise(1000),
      text("warmup_type", "After n updates the rise is ln n / ln steps, or (n - 1) / steps.")
          .among({{"log"}, {"linear"}})
          .otherwise("log")};
  const std::vector<Key> bounds = {
      rates("warmup_min_lr", "The rate of the first two updates.").otherwise(0),
      rates("warmup_max_lr", "The peak, at the optimizer's rate. Unset, each group's own rate.")};
  const std::vector<Key> total = {
      integer("total_num_steps", "Where the fall ends, warm-up included.").at_least(0).needed()};
  return {
      variant("WarmupLR", "Rises, then stays.", {bounds, warmup, start}),
      variant("WarmupDecayLR", "Rises, then falls in a line to `warmup_min_lr`.",
              {total, bounds, warmup, start}),
      variant("WarmupCosineLR", "Rises to each group's own rate, then falls along a cosine.",
              {total,
               {amount("warmup_min_ratio", 0, "The first rate, as a share of the peak."),
                amount("cos_min_ratio", 1e-4, "The last rate, as a share of the peak.")},
               warmup,
               start}),
      variant("LRRangeTest", "Rises without end.",
              {{rates("lr_range_test_min_lr", "The first rate.").otherwise(1e-3),
                steps("lr_range_test_step_size", "Updates in one interval.").otherwise(2000),
                number("lr_range_test_step_rate", "Each interval adds this times the first rate.")
                    .otherwise(1),
                flag("lr_range_test_staircase", false, "Rises only when an interval ends.")},
               start}),
      variant(
          "OneCycle", "Rises, falls, then decays, while the first beta does the opposite.",
          {{rates("cycle_min_lr", "The rate at both ends of the cycle.").needed(),
            rates("cycle_max_lr", "The peak, at the optimizer's rate.").needed(),
            number("cycle_first_step_size", "Updates in the rise.").above(0).otherwise(2000),
            number("cycle_second_step_size", "Updates in the fall. Unset, as the rise.")
                .at_least(0),
            integer("cycle_first_stair_count", "Stairs in the rise; 0 is a line.")
                .at_least(0)
                .otherwise(0),
            integer("cycle_second_stair_count", "Stairs in the fall. Unset, as the rise.")
                .at_least(0),
            amount("decay_step_size", 0, "Updates in one interval after the cycle; 0 is no decay."),
            amount("decay_lr_rate", 0, "Divides the rate by 1 + this times the intervals."),
            flag("cycle_momentum", true, "Whether the first beta, or the momentum, cycles too."),
            rates("cycle_min_mom", "The first beta at the peak.").below(1).otherwise(0.8),
            rates("cycle_max_mom", "The first beta at both ends.").below(1).otherwise(0.9),
            number("decay_mom_rate", "Multiplies it by 1 + this times the intervals.")
                .otherwise(0)},
           start})};
}

Key torch_scheduler(const char* name, const std::vector<Key>& own) {
  return variant(
      name, "As in `torch.optim.lr_scheduler`, stepped once per update.",
      {own,
       {integer("last_epoch", "a schedule resumes from a checkpoint").otherwise(-1).unsupported(),
        flag("verbose", false).idle()}});
}

std::vector<Key> schedulers() {
  const auto factor = [](const char* name) { return number(name).above(0).at_most(1); };
  const Key total_iters = integer("total_iters").at_least(0).otherwise(5);
  std::vector<Key> all = deepspeed_schedulers();
  all.insert(
      all.end(),
      {torch_scheduler("StepLR", {steps("step_size").needed(), amount("gamma", 0.1)}),
       torch_scheduler("MultiStepLR",
                       {key(Type::integers, "milestones").needed(), amount("gamma", 0.1)}),
       torch_scheduler("ExponentialLR", {number("gamma").at_least(0).needed()}),
       torch_scheduler("LinearLR", {factor("start_factor").otherwise(1.0 / 3),
                                    amount("end_factor", 1).at_most(1), total_iters}),
       torch_scheduler("ConstantLR", {factor("factor").otherwise(1.0 / 3), total_iters}),
       torch_scheduler("CosineAnnealingLR", {steps("T_max").needed(), amount("eta_min", 0)})});
  return all;
}

Key algorithm(const char* name, const char* help, std::vector<Key> variants) {
  Key declared = section(name, help,
                         {text("type", "A built-in or a registered name."),
                          key(Type::anything, "params", "Depends on `type`.")});
  declared.type = Type::algorithm;
  declared.variants = std::move(variants);
  return declared;
}

}  // namespace
}  // namespace declare

Key optimizer_key() {
  Key key = declare::algorithm("optimizer", "The update rule.", declare::optimizers());
  key.children.push_back(declare::flag("legacy_fusion", false).idle());
  return key.in_any_case();
}

Key scheduler_key() {
  return declare::algorithm("scheduler", "The learning-rate schedule.", declare::schedulers());
}

}  // namespace tessera::config
