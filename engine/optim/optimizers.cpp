#include "engine/optim/optimizers.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <sstream>
#include <unordered_set>

#include "engine/optim/contents.h"
#include "tessera/error.h"
#include "zero/comm/message.h"
#include "zero/updater.h"

namespace tessera::optim {
namespace {

/// What a rank says of its optimizers before an update.
struct Stance {
  static constexpr int64_t kNumbersPerSeat = 3;

  std::vector<int64_t> seats;  ///< For each parameter: its optimizer, its group, and if it trains.
  std::vector<std::vector<std::vector<double>>> hyperparameters;
  std::vector<std::vector<std::string>> fields;  ///< See `spread_fields`.
};

/// By group, all that the options of a user's optimizer tell, if several ranks step it. A program
/// cannot reach the other fields of LAMB's and Muon's.
std::vector<std::string> spread_fields(Managed& managed, int ranks) {
  const OpaqueStepper* opaque = managed.opaque();
  std::vector<std::string> fields;
  if (ranks == 1 || opaque == nullptr || !opaque->per_tensor() ||
      keeps_moments(*managed.object())) {
    return fields;
  }
  for (const OptimizerParamGroup& group : managed.object()->param_groups()) {
    fields.push_back(fields_of(group.options()).dump());
  }
  return fields;
}

Stance read_stance(const std::string& ballot) {
  Stance stance;
  zero::unpack(ballot, stance.seats, stance.hyperparameters, stance.fields);
  return stance;
}

std::string exact(const std::vector<double>& numbers) {
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::digits10);
  for (const double& number : numbers) text << (&number == numbers.data() ? "" : ", ") << number;
  return text.str();
}

void drop_repeats(std::vector<at::Tensor>& group, const std::string& whom,
                  const Inventory& inventory, const LogSink& log) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::erase_if(group, [&](const at::Tensor& tensor) {
    if (inventory.is_buffer(tensor) || seen.insert(tensor.unsafeGetTensorImpl()).second) {
      return false;
    }
    log(LogLevel::warning,
        whom + " lists \"" + inventory.parameters()[index_of(inventory, tensor, whom)].name() +
            "\" twice, as parameters() does with tied weights; it is updated once a step, where " +
            "LibTorch would update it twice");
    return true;
  });
}

/// An object may lack some, and a factory may pass over some that it was given.
void warn_of_unseated(std::span<const std::optional<Seat>> seats, const Inventory& inventory,
                      const LogSink& log) {
  std::vector<std::string> left;
  for (size_t index = 0; index < seats.size(); ++index) {
    const ModelTensor& parameter = inventory.parameters()[index];
    if (!seats[index] && parameter.tensor.requires_grad()) left.push_back(parameter.name());
  }
  if (left.empty()) return;
  log(LogLevel::warning,
      c10::str(left.size(), " parameters, such as \"", left.front(), "\", require a gradient ",
               "but are in no optimizer, so they do not train; add or freeze them"));
}

}  // namespace

Optimizers::Optimizers(std::span<const Recipe> recipes, const Inventory& inventory,
                       zero::Shards& shards, LogSink log)
    : inventory_(inventory), shards_(shards), log_(std::move(log)) {
  for (const Recipe& recipe : recipes) all_.emplace_back(recipe, inventory, shards, log_);
  rescan();
  first_seats_ = seats_;
  take_in_edits();  // The state that the optimizers bring along.
  if (!all_.empty()) warn_of_unseated(seats_, inventory, log_);
}

Managed& Optimizers::named(const std::string& name) {
  const auto found = std::ranges::find(all_, name, &Managed::name);
  if (found != all_.end()) return *found;
  std::string known;
  for (const Managed& each : all_) known += (known.empty() ? "\"" : ", \"") + each.name() + "\"";
  throw UsageError(all_.empty() ? "this engine has no optimizer and runs forward only; add an "
                                  "\"optimizer\" section to the config, or pass one to initialize"
                                : "there is no optimizer \"" + name + "\"; choose from " + known);
}

void Optimizers::rescan() {
  std::vector<std::optional<Seat>> seats(inventory_.parameters().size());
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    Managed& managed = all_[optimizer];
    const std::string whom = title(managed.name());
    std::vector<size_t> members;
    std::vector<OptimizerParamGroup>& groups = managed.object()->param_groups();
    for (size_t group = 0; group < groups.size(); ++group) {
      drop_repeats(groups[group].params(), whom, inventory_, log_);
      for (const at::Tensor& tensor : groups[group].params()) {
        if (inventory_.is_buffer(tensor) && !tensor.requires_grad()) continue;
        const size_t index = members.emplace_back(index_of(inventory_, tensor, whom));
        const std::string& name = inventory_.parameters()[index].name();
        if (const std::optional<Seat>& seat = seats[index]) {
          throw UsageError(c10::str("\"", name, "\" is in group ", seat->group, " of ",
                                    title(all_[seat->optimizer].name()), " and again in group ",
                                    group, " of ", whom, "; list it in one"));
        }
        if (all_.size() > 1 && holder_of(index).value_or(optimizer) != optimizer) {
          throw UsageError(c10::str("\"", name, "\" has state in another optimizer, so it cannot ",
                                    "move to ", whom, "; leave it where it was, or call ",
                                    "Engine::reset_optimizer_state before moving it"));
        }
        seats[index] = Seat{optimizer, group};
      }
    }
    managed.scheduling().add_groups();
    if (OpaqueStepper* opaque = managed.opaque()) opaque->place(members);
  }
  seats_ = std::move(seats);
}

bool Optimizers::has_regrouped(size_t optimizer) const {
  const Managed& managed = all_[optimizer];
  const auto is_its = [&](const std::optional<Seat>& seat) {
    return seat && seat->optimizer == optimizer;
  };
  const auto stays = [&](const std::optional<Seat>& now, const std::optional<Seat>& first) {
    return now == first || (!is_its(now) && !is_its(first));
  };
  return managed.object()->param_groups().size() != managed.first_groups().size() ||
         !std::ranges::equal(seats_, first_seats_, stays);
}

std::optional<size_t> Optimizers::holder_of(size_t parameter) {
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    if (all_[optimizer].state().holds(parameter)) return optimizer;
  }
  return {};
}

void Optimizers::add_group(const ParameterGroup& group, const std::string& name) {
  Managed& managed = named(name);
  rescan();
  std::vector<size_t> available;
  for (size_t index = 0; index < seats_.size(); ++index) {
    if (!seats_[index] || &all_[seats_[index]->optimizer] == &managed) available.push_back(index);
  }
  const Following following = follow({&group, 1}, available, inventory_, name, log_);
  std::erase_if(available, [&](size_t index) { return !following[index]; });
  managed.add_group(group, available);
  rescan();
}

std::vector<ParameterInfo> Optimizers::table() {
  rescan();
  std::vector<ParameterInfo> rows;
  for (const ModelTensor& parameter : inventory_.parameters()) {
    ParameterInfo row;
    row.name = parameter.name();
    row.frozen = !parameter.tensor.requires_grad();
    if (const std::optional<Seat>& seat = seats_[rows.size()]) {
      const Managed& managed = all_[seat->optimizer];
      const OptimizerOptions& options = managed.object()->param_groups()[seat->group].options();
      row.optimizer = managed.name();
      row.group = seat->group;
      row.lr = rate_of(options).value_or(NAN);
      row.weight_decay = decay_of(options);
    }
    rows.push_back(std::move(row));
  }
  return rows;
}

void Optimizers::require_fused(size_t parameter) {
  Managed& managed = all_[seats_[parameter]->optimizer];
  if (managed.opaque() == nullptr) return;
  throw UsageError("the gradient of \"" + inventory_.parameters()[parameter].name() +
                   "\" is sparse, and " + title(managed.name()) + " would get it dense, which " +
                   "may change its algorithm; build that Embedding without sparse");
}

std::string Optimizers::ballot() {
  rescan();
  Stance stance;
  for (size_t index = 0; index < seats_.size(); ++index) {
    const std::optional<Seat>& seat = seats_[index];
    stance.seats.push_back(seat ? static_cast<int64_t>(seat->optimizer) : -1);
    stance.seats.push_back(seat ? static_cast<int64_t>(seat->group) : -1);
    stance.seats.push_back(seat && inventory_.parameters()[index].tensor.requires_grad() ? 1 : 0);
  }
  bool edited = false;
  for (Managed& managed : all_) {
    managed.scheduling().check();
    stance.hyperparameters.push_back(managed.hyperparameters());
    stance.fields.push_back(spread_fields(managed, shards_.ranks().size()));
    edited = edited || managed.state().is_edited();
  }
  return zero::pack(zero::pack(stance.seats, stance.hyperparameters, stance.fields), edited);
}

void Optimizers::compare(const zero::Ballots& ballots) {
  zero::Ballots stances(ballots.size());
  bool any_edited = false;
  for (size_t rank = 0; rank < ballots.size(); ++rank) {
    bool edited = false;
    zero::unpack(ballots[rank], stances[rank], edited);
    any_edited = any_edited || edited;
  }
  require_alike(stances);
  if (any_edited) take_in_edits();
}

void Optimizers::require_alike(const zero::Ballots& ballots) const {
  const auto odd =
      std::ranges::find_if(ballots, [&](const auto& each) { return each != ballots[0]; });
  if (odd == ballots.end()) return;
  const std::string ranks = c10::str("ranks 0 and ", odd - ballots.begin());
  const Stance first = read_stance(ballots[0]);
  const Stance other = read_stance(*odd);
  const auto seat = std::ranges::mismatch(first.seats, other.seats).in1;
  if (seat != first.seats.end()) {
    const int64_t index = (seat - first.seats.begin()) / Stance::kNumbersPerSeat;
    throw PeerError(ranks + " disagree on whether \"" + inventory_.parameters()[index].name() +
                    "\" trains, or in which group; freeze and group alike on every rank");
  }
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    const auto& ours = first.hyperparameters[optimizer];
    const auto& theirs = other.hyperparameters.at(optimizer);
    const auto [a, b] = std::ranges::mismatch(ours, theirs);
    if (a == ours.end() || b == theirs.end()) continue;
    throw PeerError(c10::str(ranks, " have different hyperparameters in group ", a - ours.begin(),
                             " of ", title(all_[optimizer].name()), ", the rate first: (",
                             exact(*a), ") and (", exact(*b), "); set them alike on every rank, ",
                             "and step a plateau scheduler through Engine::step_scheduler"));
  }
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    const auto& ours = first.fields[optimizer];
    const auto& theirs = other.fields.at(optimizer);
    const auto [a, b] = std::ranges::mismatch(ours, theirs);
    if (a == ours.end() || b == theirs.end()) continue;
    throw PeerError(c10::str(ranks, " have different options in group ", a - ours.begin(), " of ",
                             title(all_[optimizer].name()), ": ", *a, " and ", *b,
                             "; set them alike on every rank"));
  }
  throw PeerError(ranks + " have different numbers of parameter groups; add them on every rank");
}

std::optional<std::string> Optimizers::measure(const std::vector<bool>& used, double scale) {
  const std::vector<double> squares = zero::squared_norms(shards_, used);
  std::vector<double> sums(all_.size());
  int64_t culprit = -1;
  for (size_t index = 0; index < squares.size(); ++index) {
    if (!used[index]) continue;
    sums[seats_[index]->optimizer] += squares[index];
    if (!std::isfinite(squares[index])) culprit = static_cast<int64_t>(index);
  }
  std::vector<double> totals(all_.size());
  std::optional<std::string> name;
  for (const std::string& ballot :
       shards_.ranks().sequencer().meet("the gradient norm", zero::pack(sums, culprit))) {
    zero::unpack(ballot, sums, culprit);
    std::ranges::transform(totals, sums, totals.begin(), std::plus());
    if (culprit >= 0) name = inventory_.parameters()[culprit].name();
  }
  for (size_t i = 0; i < all_.size(); ++i) all_[i].norm = std::sqrt(totals[i]) * scale;
  return name;
}

void Optimizers::update(const std::vector<bool>& used, double scale) {
  std::vector<std::vector<size_t>> members(all_.size());
  for (size_t index = 0; index < used.size(); ++index) {
    if (used[index]) members[seats_[index]->optimizer].push_back(index);
  }
  std::vector<std::optional<zero::Assignment>> assignments(used.size());
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    Managed& managed = all_[optimizer];
    if (members[optimizer].empty()) continue;
    const auto factor = static_cast<float>(scale * managed.gradient_factor());
    if (OpaqueStepper* opaque = managed.opaque()) {
      managed.own_state().run([&] {
        opaque->step(members[optimizer], factor);
        for (const size_t index : members[optimizer]) managed.own_state().set_held(index, true);
      });
      continue;
    }
    std::vector<kernels::Rule> rules(managed.object()->param_groups().size());
    for (size_t group = 0; group < rules.size(); ++group) rules[group] = managed.rule(group);
    for (const size_t index : members[optimizer]) {
      assignments[index] = {rules[seats_[index]->group], factor};
      // A sum that was set already has its first value in it.
      auto* adagrad = std::get_if<kernels::Adagrad>(&assignments[index]->rule);
      if (adagrad != nullptr && managed.state().holds(index))
        adagrad->initial_accumulator_value = 0;
    }
  }
  shards_.ranks().sequencer().lockstep("the update", [&] { zero::update(shards_, assignments); });
  updated_.clear();
  for (size_t optimizer = 0; optimizer < all_.size(); ++optimizer) {
    Managed& managed = all_[optimizer];
    if (members[optimizer].empty()) continue;
    for (const size_t index : members[optimizer]) {
      if (assignments[index] && shards_.parameters()[index].steps > 0) {
        managed.fused_state().set_held(index, true);
      }
      shards_.parameters()[index].updated = true;
      // A graph that was kept from before now fails as it would after LibTorch's own step.
      shards_.parameters()[index].tensor.unsafeGetTensorImpl()->bump_version();
    }
    if (managed.opaque() == nullptr) managed.state().show();
    updated_.push_back(&managed);
  }
}

void Optimizers::advance_schedules() {
  for (Managed* managed : std::exchange(updated_, {})) managed->scheduling().advance();
}

void Optimizers::change_state(const std::vector<std::vector<StateChange>>& changes) {
  const auto is_none = [](const auto& each) { return each.empty(); };
  if (std::ranges::all_of(changes, is_none)) return;
  for (size_t i = 0; i < all_.size(); ++i) all_[i].state().check(changes[i]);
  for (size_t i = 0; i < all_.size(); ++i) {
    if (changes[i].empty()) continue;
    all_[i].state().apply(changes[i]);  // Its meeting follows every rank's checks.
    all_[i].state().show();
  }
}

void Optimizers::take_in_edits() {
  const auto drop_the_rest = c10::make_scope_exit([&] {
    for (Managed& managed : all_) managed.state().show();
  });
  std::vector<std::vector<StateChange>> changes;
  changes.reserve(all_.size());
  for (Managed& managed : all_) changes.push_back(pool_changes(managed.state().edits(), shards_));
  change_state(changes);
}

StateDict Optimizers::read_state(size_t parameter) {
  rescan();
  take_in_edits();
  const std::optional<Seat>& seat = seats_[parameter];
  if (!seat) return StateDict();
  Managed& managed = all_[seat->optimizer];
  return managed.state().read(parameter, managed.object()->param_groups()[seat->group].options());
}

void Optimizers::reset_state(std::span<const size_t> parameters) {
  rescan();
  take_in_edits();
  std::vector<std::vector<StateChange>> changes(all_.size());
  for (const size_t index : parameters) {
    std::optional<size_t> optimizer = holder_of(index);
    if (!optimizer && seats_[index]) optimizer = seats_[index]->optimizer;
    if (optimizer) changes[*optimizer].push_back({index, StateChange::Kind::restart});
  }
  change_state(changes);
}

void Optimizers::set_state(std::span<const size_t> parameters, const StateDict& values) {
  rescan();
  take_in_edits();
  std::vector<StateChange> offered;
  if (shards_.ranks().rank() == 0) offered.push_back({0, StateChange::Kind::set, 0, values});
  StateChange change = pool_changes(std::move(offered), shards_).at(0);
  std::vector<std::vector<StateChange>> changes(all_.size());
  for (const size_t index : parameters) {
    if (!seats_[index]) {
      throw UsageError(
          "Engine::set_optimizer_state: \"" + inventory_.parameters()[index].name() +
          "\" is in no optimizer; give it to one, or choose patterns that leave it out");
    }
    change.parameter = index;
    if (!change.values.is_empty()) changes[seats_[index]->optimizer].push_back(change);
  }
  change_state(changes);
}

}  // namespace tessera::optim
