#include "engine/optim/saved_options.h"

#include <cmath>
#include <map>
#include <string>
#include <utility>

#include "engine/optim/serialized_state.h"

namespace tessera::optim {

using checkpoints::from_double;
using checkpoints::from_tree;
using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::to_double;

namespace {

/// All of them if they were saved by the same algorithm, and otherwise those that any has.
void reoffload_options(OptimizerOptions& options, const Json& group, bool same_algorithm) {
  if (same_algorithm && !group.value("options", Json()).is_null()) {
    Json fields = fields_of(options);  // The class may have gained some.
    fields.update(group["options"]);
    torch::serialize::InputArchive archive;
    from_tree(
        fields,
        [](const Json& /*stand_in*/) -> at::Tensor {
          TORCH_CHECK(false, "options hold no tensor");
        },
        archive);
    options.serialize(archive);
  }
  if (group.contains("weight_decay")) set_decay(options, to_double(group["weight_decay"]));
  if (same_algorithm && group.contains("momentum"))
    set_momentum(options, to_double(group["momentum"]));
}

/// What the user has changed of one group, with the new values.
struct Revision {
  bool empty() const { return !rate && !decay && numbers.empty() && fields.empty(); }

  std::optional<double> rate = {};
  std::optional<double> decay = {};
  std::map<size_t, double> numbers =
      {};                        ///< By their places in `EngineOptimizer::hyperparameters`.
  Json fields = Json::object();  ///< Of an opaque optimizer's serialised options.
};

/// Compares one optimizer's groups with those of the saved run.
class Reviser {
 public:
  Reviser(EngineOptimizer& engine_optimizer, const Json& saved)
      : engine_optimizer_(engine_optimizer),
        saved_(saved),
        same_algorithm_(saved.at("algorithm") == engine_optimizer.algorithm()),
        defaults_(engine_optimizer.hyperparameters(engine_optimizer.object()->defaults())) {}

  bool same_algorithm() const { return same_algorithm_; }

  /// Of a group that `initialize` sets up.
  Revision of_first(const Pairing& pairing) {
    const EngineOptimizer::FirstGroup& first = engine_optimizer_.first_groups()[*pairing.first];
    const std::vector<double> now = engine_optimizer_.hyperparameters(*first.options);
    const Json& before = saved_.at("first_hyperparameters").at(pairing.saved);
    const auto lr_mult = saved_.at("groups").at(pairing.saved).at("lr_mult").get<double>();
    // Muon has two sets of defaults.
    const bool is_builtin = keeps_moments(*engine_optimizer_.object());
    Revision revision;
    for (size_t place = 0; place < (same_algorithm_ ? now.size() : 1); ++place) {
      const auto old = before.at(place).get<double>();
      if (old != now[place] && place == 0) revision.rate = now[0];
      if (old != now[place] && place > 0) revision.numbers[place] = now[place];
      if (place == 0 && (lr_mult == 0 || first.lr_mult == 0)) continue;
      const double value = place == 0 ? now[0] / first.lr_mult : now[place];
      if (!is_builtin && !is_same_rate(value, defaults_[place])) continue;
      const std::pair key(place, static_cast<float>(place == 0 ? old / lr_mult : old));
      new_defaults_[key] = old != now[place] ? std::optional(value) : std::nullopt;
    }
    if (same_algorithm_ && engine_optimizer_.opaque() != nullptr) revise_fields(revision, pairing);
    return revision;
  }

  /// Of a group that the saved run added, which has these `options`. Each value that it had taken
  /// from the optimizer follows the optimizer's. Call this after `of_first`.
  Revision of_added(const Json& group, const OptimizerOptions& options, double lr_mult) {
    Revision revision;
    std::vector<double> numbers = engine_optimizer_.hyperparameters(options);
    numbers[0] = lr_mult > 0 ? to_double(group.at("base")) / lr_mult : -1;
    for (size_t place = 0; place < numbers.size(); ++place) {
      const auto found = new_defaults_.find({place, static_cast<float>(numbers[place])});
      if (found == new_defaults_.end() || !found->second || std::isnan(numbers[place])) continue;
      if (place == 0) revision.rate = *found->second * lr_mult;
      if (place > 0) revision.numbers[place] = *found->second;
    }
    const Json fields = group.value("options", Json());
    for (const auto& [key, change] : new_fields_) {
      if (fields.contains(key) && fields[key] == change.first) revision.fields[key] = change.second;
    }
    return revision;
  }

 private:
  void revise_fields(Revision& revision, const Pairing& pairing) {
    Json before;
    if (keeps_moments(*engine_optimizer_.object())) {
      // A program can change no others, so those are still as they were set up.
      before = saved_.at("groups").at(pairing.saved).value("options", Json::object());
      for (const char* key : {"lr", "weight_decay", "beta1"}) before.erase(key);
      if (!pairing.is_own) before.erase("orthogonalize");
    } else if (saved_.contains("first_options")) {
      before = saved_["first_options"].at(pairing.saved);
    }
    const Json now = fields_of(*engine_optimizer_.first_groups()[*pairing.first].options);
    for (const auto& item : now.items()) {
      if (!before.contains(item.key()) || before[item.key()] == item.value()) continue;
      revision.fields[item.key()] = item.value();
      new_fields_[item.key()] = std::pair<Json, Json>(before[item.key()], item.value());
    }
  }

  EngineOptimizer& engine_optimizer_;
  const Json& saved_;
  bool same_algorithm_;
  std::vector<double> defaults_;
  /// By place and old value, which is rounded since a rate has been multiplied and divided.
  std::map<std::pair<size_t, float>, std::optional<double>> new_defaults_;
  std::map<std::string, std::pair<Json, Json>> new_fields_;  ///< The old value and the new.
};

/// All but the rate.
void restore_revised(const EngineOptimizer& engine_optimizer, OptimizerOptions& options, Json group,
                     const Revision& revision, bool same_algorithm) {
  if (!revision.fields.empty()) group["options"].update(revision.fields);
  reoffload_options(options, group, same_algorithm);
  if (!revision.numbers.empty()) {
    std::vector<double> numbers = engine_optimizer.hyperparameters(options);
    for (const auto& [place, value] : revision.numbers) numbers.at(place) = value;
    engine_optimizer.set_hyperparameters(options, numbers);
  }
  if (revision.decay) set_decay(options, *revision.decay);
}

/// The saved rate, which keeps its proportion to the base if a scheduler had set it.
Scheduling::Rate rate_from(const Json& group, std::optional<double> new_base, bool had_scheduler) {
  Scheduling::Rate rate{.rebased = new_base.has_value()};
  if (group.contains("scheduled")) rate.scheduled = group["scheduled"].get<bool>();
  if (group.contains("lr")) rate.value = to_double(group["lr"]);
  if (!new_base || !rate.value) return rate;
  const double base = to_double(group.at("base"));
  rate.value = had_scheduler && base > 0 ? *rate.value / base * *new_base : *new_base;
  return rate;
}

}  // namespace

void describe_options(Json& entry, EngineOptimizer& engine_optimizer) {
  const bool has_own_fields =
      engine_optimizer.opaque() != nullptr && !keeps_moments(*engine_optimizer.object());
  entry["first_hyperparameters"] = Json::array();
  for (const EngineOptimizer::FirstGroup& first : engine_optimizer.first_groups()) {
    entry["first_hyperparameters"].push_back(engine_optimizer.hyperparameters(*first.options));
    if (has_own_fields) entry["first_options"].push_back(fields_of(*first.options));
  }
  const std::vector<Scheduling::Group> rates = engine_optimizer.scheduling().progress().groups;
  const std::vector<double> scheduled = engine_optimizer.scheduling().scheduled_rates();
  for (size_t index = 0; index < entry["groups"].size(); ++index) {
    const OptimizerOptions& options = engine_optimizer.object()->param_groups()[index].options();
    const Scheduling::Group& own = rates.at(index);
    Json& group = entry["groups"][index];
    group["base"] = from_double(own.base);
    group["lr_mult"] = own.lr_mult;
    group["options"] = fields_of(options);
    if (const auto rate = rate_of(options)) {
      group["lr"] = from_double(*rate);
      if (index < scheduled.size()) {
        group["scheduled"] = is_same_rate(scheduled[index], *rate);
      }
    }
    if (const auto decay = decay_of(options)) group["weight_decay"] = from_double(*decay);
    if (const auto momentum = momentum_of(options)) {
      group["momentum"] = from_double(*momentum);
    }
    if (index < engine_optimizer.first_groups().size()) continue;
    group["added_with"] = Json::array({from_double(own.first_rate), from_double(own.first_decay)});
  }
}

Scheduling::Progress plan_options(LoadPlan& plan, EngineOptimizer& engine_optimizer,
                                  const Json& saved, const std::vector<Pairing>& pairings,
                                  Scheduling::Progress progress) {
  const Optimizer& object = *engine_optimizer.object();
  const std::vector<Scheduling::Group> present = engine_optimizer.scheduling().progress().groups;
  Reviser reviser(engine_optimizer, saved);
  const bool same_algorithm = reviser.same_algorithm();
  std::vector<Revision> revisions(pairings.size());
  for (size_t index = 0; index < pairings.size(); ++index) {
    if (pairings[index].first) revisions[index] = reviser.of_first(pairings[index]);
  }
  std::string example;
  for (size_t index = 0; index < pairings.size(); ++index) {
    const Pairing& pairing = pairings[index];
    Revision& revision = revisions[index];
    Json group = saved.at("groups").at(pairing.saved);
    if (!same_algorithm && pairing.first) group.erase("weight_decay");
    // On a copy first, so that what cannot be read is refused.
    const bool exists = index < object.param_groups().size();
    const auto copy = (exists ? object.param_groups()[index].options() : object.defaults()).clone();
    reoffload_options(*copy, group, same_algorithm);

    double lr_mult = plan.amount(group, "lr_mult");
    double base = to_double(group.at("base"));
    std::pair added_with(base, decay_of(*copy).value_or(0));
    if (!pairing.first) revision = reviser.of_added(group, *copy, lr_mult);
    if (!pairing.first && group.contains("added_with")) {
      added_with = {to_double(group["added_with"].at(0)), to_double(group["added_with"].at(1))};
      if (pairing.is_own) {  // This run has added it too.
        const Scheduling::Group& own = present.at(index);
        if (own.first_rate != added_with.first) revision.rate = own.first_rate;
        if (own.first_decay != added_with.second) revision.decay = own.first_decay;
        if (revision.rate) lr_mult = own.lr_mult;
      }
    }
    restore_revised(engine_optimizer, *copy, group, revision, same_algorithm);
    if (revision.rate && example.empty()) {
      example = c10::str(", such as the rate ", *revision.rate, " instead of ", base);
    }
    base = revision.rate.value_or(base);
    Scheduling::Group rates = engine_optimizer.scheduling().group_at(base, lr_mult);
    if (pairing.first && (pairing.is_own || revision.rate)) {
      const EngineOptimizer::FirstGroup& first = engine_optimizer.first_groups()[*pairing.first];
      rates = engine_optimizer.scheduling().group_at(rate_of(*first.options).value_or(0),
                                                     first.lr_mult);
      rates.base = base;
    }
    rates.first_rate = revision.rate.value_or(added_with.first);
    rates.first_decay = revision.decay.value_or(added_with.second);
    progress.groups.push_back(rates);
    progress.rates.push_back(rate_from(group, revision.rate, progress.kind != "none"));
    progress.revised = progress.revised || !revision.empty();
    group.erase("parameters");
    plan.later([=, &engine_optimizer] {
      restore_revised(engine_optimizer, engine_optimizer.object()->param_groups()[index].options(),
                      group, revision, same_algorithm);
    });
  }
  if (progress.revised) {
    plan.log_later(LogLevel::notice,
                   title(engine_optimizer.name()) + " is set up with other hyperparameters " +
                       "than in the saved run, and goes on with the new ones" + example);
  }
  return progress;
}

}  // namespace tessera::optim
