#include "integrations/tune/search.h"

#include <algorithm>
#include <utility>

namespace tessera::tune {
namespace {

constexpr int64_t kUnitFactor = 4;
constexpr int64_t kSmallestUnit = 1 << 16;

std::vector<int64_t> divisors_of(int64_t number) {
  std::vector<int64_t> divisors;
  for (int64_t low = 1; low * low <= number; ++low) {
    if (number % low == 0) divisors.insert(divisors.end(), {low, number / low});
  }
  std::ranges::sort(divisors);
  return divisors;
}

Choice with_micro_batch(Choice choice, int64_t size) {
  choice.micro_batch = size;
  return choice;
}

}  // namespace

Search::Search(const Subject& subject, const Bytes& budget, int max_trials, Runner runner,
               Outcome first)
    : subject_(subject),
      budget_(budget),
      trials_left_(max_trials - 1),
      runner_(std::move(runner)),
      micro_batches_(divisors_of(subject.batch().global / subject.plan().ranks)),
      results_{{subject.given(), std::move(first)}} {
  check_micro_batch(results_.front());
}

void Search::run() {
  try_placements();
  if (!best()) try_to_fit();
  try_micro_batches();
  try_less_sharding();
  try_unit_sizes();
}

/// From the one that holds the most to the one that holds the least.
std::vector<Choice> Search::placements() const {
  using enum OffloadDevice;
  const Choice given = subject_.given();
  const bool accelerator = subject_.plan().accelerator;
  const bool alone = subject_.plan().ranks == 1;
  std::vector<Choice> choices;
  const auto add = [&](int stage, OffloadDevice optimizer, OffloadDevice weights) {
    // Where the CPU computes, "cpu" and "none" are the same, and the user's word stays.
    if (!accelerator && optimizer == none && stage >= 1 && given.optimizer == cpu) optimizer = cpu;
    if (!accelerator && weights == none && stage == 3 && given.weights == cpu) weights = cpu;
    choices.push_back({stage, optimizer, weights, given.micro_batch});
  };
  // One rank has nothing to shard.
  for (int stage = 0; stage <= (alone ? 0 : 3); ++stage) add(stage, none, none);
  if (accelerator) {
    add(2, cpu, none);
    if (!alone) add(3, cpu, none);
    add(3, cpu, cpu);
  }
  if (subject_.has_nvme()) {
    add(2, nvme, none);
    add(3, nvme, accelerator ? cpu : none);
    add(3, nvme, nvme);
  }
  return choices;
}

void Search::try_placements() {
  // Of those that offload to the same tier, each is slower than the one before.
  std::optional<OffloadDevice> settled;
  for (const Choice& choice : placements()) {
    if (settled == choice.optimizer) continue;
    const bool offloads = choice.optimizer == OffloadDevice::nvme ||
                          (choice.optimizer == OffloadDevice::cpu && subject_.plan().accelerator);
    if (attempt(choice) == Verdict::measured && offloads) settled = choice.optimizer;
  }
}

void Search::try_to_fit() {
  const auto lacks_room = [](const Result& result) {
    return result.outcome.verdict == Verdict::too_large ||
           result.outcome.verdict == Verdict::pruned;
  };
  if (std::ranges::none_of(results_, lacks_room)) return;
  const std::vector<Choice> choices = placements();
  for (const Choice& choice : choices) {
    if (can_vary_micro_batch() && attempt(with_micro_batch(choice, 1)) == Verdict::measured) return;
  }
  Choice least = choices.back();
  if (can_vary_micro_batch()) least.micro_batch = 1;
  least.unit_size = kSmallestUnit;
  attempt(least);
}

void Search::try_micro_batches() {
  for (const auto next : {&Search::larger, &Search::smaller}) {
    bool moved = false;
    while (const std::optional<Result> leader = best()) {
      const std::optional<int64_t> size = (this->*next)(leader->choice.micro_batch);
      if (!size || !can_vary_micro_batch() || !wins(with_micro_batch(leader->choice, *size))) break;
      moved = true;
    }
    if (moved) return;
  }
}

/// A placement before the leader's that a trial found too large may win on smaller batches.
void Search::try_less_sharding() {
  const std::optional<Result> leader = best();
  if (!leader) return;
  const auto was_too_large = [&](const Choice& choice) {
    const auto known = std::ranges::find(results_, choice, &Result::choice);
    return known != results_.end() && known->outcome.verdict == Verdict::too_large;
  };
  for (Choice choice : placements()) {
    if (with_micro_batch(choice, leader->choice.micro_batch) == leader->choice) return;
    if (was_too_large(with_micro_batch(choice, 1))) continue;
    while (was_too_large(choice) && can_vary_micro_batch()) {
      const std::optional<int64_t> size = smaller(choice.micro_batch);
      if (!size) break;
      choice.micro_batch = *size;
      if (attempt(choice) == Verdict::measured) return;
    }
  }
}

void Search::try_unit_sizes() {
  const std::optional<Result> leader = best();
  if (!leader) return;
  const int64_t size = leader->outcome.last.unit_numel;
  Choice choice = leader->choice;
  choice.unit_size = size * kUnitFactor;
  if (size < subject_.plan().model.parameters && wins(choice)) return;
  choice.unit_size = size / kUnitFactor;
  if (choice.unit_size >= kSmallestUnit && choice.unit_size < subject_.plan().model.parameters)
    attempt(choice);
}

Verdict Search::attempt(const Choice& choice) {
  const auto known = std::ranges::find(results_, choice, &Result::choice);
  if (known != results_.end()) return known->outcome.verdict;
  const Bytes planned = subject_.planned(choice);
  if (std::string cause = excess(planned, budget_); !cause.empty()) {
    results_.push_back(
        {choice, {.verdict = Verdict::pruned, .cause = std::move(cause), .peak = planned}});
    return Verdict::pruned;
  }
  if (trials_left_ == 0) {
    cut_short_ = true;
    return Verdict::failed;
  }
  --trials_left_;
  results_.push_back({choice, runner_(choice)});
  check_micro_batch(results_.back());
  return results_.back().outcome.verdict;
}

bool Search::wins(const Choice& choice) {
  if (attempt(choice) != Verdict::measured) return false;
  const std::optional<Result> leader = best();
  return leader && leader->choice == choice;
}

bool Search::can_vary_micro_batch() const {
  return subject_.batch().managed_accumulation && !micro_batch_ignored_;
}

/// A program with batches of its own size would train on another global batch, and seem faster.
void Search::check_micro_batch(const Result& result) {
  if (result.outcome.verdict != Verdict::measured) return;
  const monitor::TrialUpdate& seen = result.outcome.last;
  const auto fed_the_same = [&](const Result& other) {
    return other.choice.micro_batch != result.choice.micro_batch && seen.first_batch_extent > 0 &&
           other.outcome.last.first_batch_extent == seen.first_batch_extent;
  };
  if (seen.read_micro_batch && std::ranges::none_of(results_, fed_the_same)) return;
  micro_batch_ignored_ = true;
  for (auto& [choice, outcome] : results_) {
    if (choice.micro_batch == subject_.batch().micro || outcome.verdict != Verdict::measured)
      continue;
    outcome.verdict = Verdict::failed;
    outcome.cause = "the program ignored the micro-batch size";
  }
}

std::optional<int64_t> Search::larger(int64_t micro_batch) const {
  const auto found = std::ranges::lower_bound(micro_batches_, 2 * micro_batch);
  if (found != micro_batches_.end()) return *found;
  return std::nullopt;
}

std::optional<int64_t> Search::smaller(int64_t micro_batch) const {
  const auto found = std::ranges::upper_bound(micro_batches_, micro_batch / 2);
  if (found != micro_batches_.begin()) return *(found - 1);
  return std::nullopt;
}

std::vector<Result> Search::ranked() const {
  std::vector<Result> results = results_;
  std::ranges::stable_sort(results, std::greater(), [](const Result& result) {
    return result.outcome.verdict == Verdict::measured ? result.outcome.samples_per_second : 0;
  });
  return results;
}

std::optional<Result> Search::best() const {
  Result first = ranked().front();
  if (first.outcome.verdict != Verdict::measured) return std::nullopt;
  return first;
}

}  // namespace tessera::tune
