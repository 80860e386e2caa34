#include "integrations/tune/table.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "offload/memory_names.h"

namespace tessera::tune {
namespace {

using Row = std::vector<std::string>;

std::string rate_of(const Outcome& outcome) {
  if (outcome.verdict != Verdict::measured) return "-";
  std::ostringstream text;
  text << std::fixed << std::setprecision(outcome.samples_per_second < 10 ? 3 : 1)
       << outcome.samples_per_second;
  return text.str();
}

std::string cause_of(const Outcome& outcome) {
  return (outcome.verdict == Verdict::pruned ? "planned " : "") + outcome.cause;
}

/// Every column but the last is aligned to the right.
std::string aligned(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size() - 1);
  for (const Row& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) {
      text.append(widths[i] - row[i].size() + (i > 0 ? 2 : 0), ' ').append(row[i]);
    }
    text.append(row.back().empty() ? "" : "  ").append(row.back()).append("\n");
  }
  return text;
}

}  // namespace

std::string describe(const Choice& choice, const Outcome& outcome) {
  std::ostringstream line;
  line << "stage " << choice.stage;
  if (choice.optimizer != OffloadDevice::none)
    line << ", optimizer on " << name_of(choice.optimizer);
  if (choice.weights != OffloadDevice::none) line << ", weights on " << name_of(choice.weights);
  line << ", micro-batch " << choice.micro_batch;
  if (choice.unit_size > 0) line << ", unit size " << choice.unit_size;
  line << ": "
       << (outcome.verdict == Verdict::measured ? rate_of(outcome) + " samples/s"
                                                : cause_of(outcome));
  return line.str();
}

std::string table_of(const std::vector<Result>& results, const Choice& given) {
  std::vector<Row> rows = {
      {"samples/s", "stage", "optimizer", "weights", "micro-batch", "unit size"}};
  std::vector<MemoryTier> tiers;
  for (const MemoryTier tier : kTiers) {
    if (std::ranges::none_of(results,
                             [&](const Result& each) { return each.outcome.peak[tier] > 0; }))
      continue;
    tiers.push_back(tier);
    rows.front().push_back(std::string(offload::kTierNames.at(static_cast<size_t>(tier))) + " MiB");
  }
  rows.front().emplace_back();
  const auto place = [](OffloadDevice device) {
    return device == OffloadDevice::none ? "-" : name_of(device);
  };
  for (const auto& [choice, outcome] : results) {
    const int64_t unit = choice.unit_size > 0 ? choice.unit_size : outcome.last.unit_numel;
    Row& row = rows.emplace_back(Row{rate_of(outcome), std::to_string(choice.stage),
                                     place(choice.optimizer), place(choice.weights),
                                     std::to_string(choice.micro_batch),
                                     unit > 0 ? std::to_string(unit) : "-"});
    for (const MemoryTier tier : tiers) row.push_back(mebibytes(outcome.peak[tier]));
    std::string& remark = row.emplace_back(cause_of(outcome));
    if (choice == given) remark += remark.empty() ? "(as given)" : " (as given)";
  }
  return aligned(rows);
}

}  // namespace tessera::tune
