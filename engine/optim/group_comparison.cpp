#include "engine/optim/group_comparison.h"

#include <algorithm>
#include <sstream>

#include "engine/optim/serialized_state.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

struct GroupDetails {
  static constexpr int64_t kNumbersPerParameter = 3;
  static auto fields(auto& self) {
    return std::tie(self.places, self.hyperparameters, self.options);
  }

  std::vector<int64_t> places;  ///< For each parameter: its optimizer, its group, and if it trains.
  std::vector<std::vector<std::vector<double>>> hyperparameters;
  std::vector<std::vector<std::string>> options;  ///< See `spread_fields`.
};

/// By group, all that the options of a user's optimizer tell, if several ranks step it. A program
/// cannot reach the other fields of LAMB's and Muon's.
std::vector<std::string> spread_fields(EngineOptimizer& engine_optimizer, int ranks) {
  const OpaqueStepper* opaque = engine_optimizer.opaque();
  std::vector<std::string> fields;
  if (ranks == 1 || opaque == nullptr || !opaque->per_tensor() ||
      keeps_moments(*engine_optimizer.object())) {
    return fields;
  }
  for (const OptimizerParamGroup& group : engine_optimizer.object()->param_groups()) {
    fields.push_back(fields_of(group.options()).dump());
  }
  return fields;
}

std::string exact(const std::vector<double>& numbers) {
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::digits10);
  for (const double& number : numbers) text << (&number == numbers.data() ? "" : ", ") << number;
  return text.str();
}

GroupDetails details_of(Optimizers& optimizers) {
  GroupDetails details;
  const std::vector<ModelTensor>& parameters = optimizers.model().parameters();
  for (size_t index = 0; index < parameters.size(); ++index) {
    const std::optional<GroupIndex>& place = optimizers.group_of(index);
    details.places.push_back(place ? static_cast<int64_t>(place->optimizer) : -1);
    details.places.push_back(place ? static_cast<int64_t>(place->group) : -1);
    details.places.push_back(place && parameters[index].tensor.requires_grad() ? 1 : 0);
  }
  for (EngineOptimizer& engine_optimizer : optimizers.all()) {
    engine_optimizer.scheduling().check();
    details.hyperparameters.push_back(engine_optimizer.hyperparameters());
    details.options.push_back(spread_fields(engine_optimizer, optimizers.shards().ranks().size()));
  }
  return details;
}

}  // namespace

uint64_t hash_of_groups(Optimizers& optimizers) {
  return std::hash<std::string>()(zero::pack(details_of(optimizers)));
}

void refuse_different_groups(Optimizers& optimizers) {
  const std::vector<std::string> all = optimizers.shards().ranks().order().all_gather(
      "the parameter groups", zero::pack(details_of(optimizers)));
  const size_t odd = zero::first_different(all);
  const std::string ranks = c10::str("ranks 0 and ", odd);
  GroupDetails first;
  GroupDetails other;
  zero::unpack(all[0], first);
  zero::unpack(all[odd], other);
  const auto place = std::ranges::mismatch(first.places, other.places).in1;
  if (place != first.places.end()) {
    const int64_t index = (place - first.places.begin()) / GroupDetails::kNumbersPerParameter;
    throw PeerError(ranks + " disagree on whether \"" +
                    optimizers.model().parameters()[index].name() +
                    "\" trains, or in which group; freeze and group alike on every rank");
  }
  for (size_t optimizer = 0; optimizer < optimizers.all().size(); ++optimizer) {
    const auto& ours = first.hyperparameters[optimizer];
    const auto& theirs = other.hyperparameters.at(optimizer);
    const auto [a, b] = std::ranges::mismatch(ours, theirs);
    if (a == ours.end() || b == theirs.end()) continue;
    throw PeerError(c10::str(ranks, " have different hyperparameters in group ", a - ours.begin(),
                             " of ", title(optimizers.all()[optimizer].name()),
                             ", the rate first: (", exact(*a), ") and (", exact(*b),
                             "); set them alike on every rank, ",
                             "and step a plateau scheduler through Engine::step_scheduler"));
  }
  for (size_t optimizer = 0; optimizer < optimizers.all().size(); ++optimizer) {
    const auto& ours = first.options[optimizer];
    const auto& theirs = other.options.at(optimizer);
    const auto [a, b] = std::ranges::mismatch(ours, theirs);
    if (a == ours.end() || b == theirs.end()) continue;
    throw PeerError(c10::str(ranks, " have different options in group ", a - ours.begin(), " of ",
                             title(optimizers.all()[optimizer].name()), ": ", *a, " and ", *b,
                             "; set them alike on every rank"));
  }
  throw PeerError(ranks + " have different numbers of parameter groups; add them on every rank");
}

}  // namespace tessera::optim
