#include "engine/config/check.h"

#include <cmath>
#include <iomanip>
#include <sstream>

#include "engine/config/batch.h"
#include "engine/config/estimate.h"
#include "engine/config/key.h"
#include "engine/config/node.h"
#include "engine/config/traffic.h"
#include "tessera/error.h"

namespace tessera::config {
namespace {

/// 0 if `suffix` stands for no factor.
double suffix_factor(std::string_view suffix) {
  const std::string letter = lower_case(suffix);
  if (letter == "k") return 1e3;
  if (letter == "m") return 1e6;
  if (letter == "b" || letter == "g") return 1e9;
  return letter == "t" ? 1e12 : 0;
}

void collect_autos(const Cursor& at, const Key* key, std::vector<std::string>& paths) {
  if (key != nullptr && key->takes_auto()) return;
  if (at.node().is_auto()) return paths.push_back(at.path());
  for (const Cursor& item : at.items()) {
    collect_autos(item, key != nullptr ? key->child(item.node().key) : nullptr, paths);
  }
}

/// A value without quotes, or `otherwise` where there is none.
std::string shown(const Cursor& at, const std::string& otherwise = "auto") {
  return at.present() ? at.node().to_text().value_or(brief(at.node())) : otherwise;
}

std::string algorithm_text(const Cursor& section, const std::string& otherwise) {
  return section.node().is_auto() ? "auto" : shown(section["type"], otherwise);
}

std::string precision_text(const Cursor& root) {
  std::string text = "fp32";
  for (const char* name : {"fp16", "bf16"}) {
    if (root[name].node().is_auto() || root[name]["enabled"].node().is_auto()) text = "auto";
  }
  for (const char* name : {"fp16", "bf16"}) {
    if (root[name]["enabled"].flag()) text = name;
  }
  const Cursor autocast = root["torch_autocast"];
  return text +
         (autocast["enabled"].flag() ? ", autocast " + shown(autocast["dtype"], "bf16") : "");
}

std::string format_text(kernels::StateFormat format) {
  const auto part = [](int bits, const char* what) {
    return bits == 32 ? "" : ", " + std::to_string(bits) + "-bit " + what;
  };
  return part(format.master_bits, "masters") + part(format.moment_bits, "moments");
}

std::string offload_text(const char* what, const OffloadSettings& offload) {
  if (offload.device == OffloadDevice::none) return "";
  return std::string(", ") + what + (offload.device == OffloadDevice::cpu ? " on cpu" : " on nvme");
}

std::string summary_of(const Resolved& resolved, int ranks) {
  const Cursor root(Access::root(resolved.config));
  const ZeroSettings& zero = resolved.settings.zero;
  std::ostringstream out;
  const auto row = [&](const char* label, const std::string& text) {
    out << std::left << std::setw(11) << label << text << '\n';
  };
  row("ranks", std::to_string(ranks));
  row("batch", shown(root["train_batch_size"]) + " (micro-batch " +
                   shown(root["train_micro_batch_size_per_gpu"]) + ", accumulation " +
                   shown(root["gradient_accumulation_steps"]) + ")");
  row("precision", precision_text(root) + format_text(resolved.settings.precision.state));
  row("stage", shown(root["zero_optimization"]["stage"]) +
                   (zero.auto_placement ? ", placed automatically"
                                        : offload_text("optimizer", zero.offload_optimizer) +
                                              offload_text("weights", zero.offload_param)));
  if (zero.shard_size)
    row("shards", "within groups of " + std::to_string(*zero.shard_size) + " ranks");
  row("optimizer", algorithm_text(root["optimizer"], "none; pass one in code to train"));
  row("scheduler", algorithm_text(root["scheduler"], "none"));
  return out.str();
}

std::string traffic_table(const Settings& settings, int64_t parameters, int ranks,
                          int ranks_per_machine) {
  constexpr double kMib = 1 << 20;
  std::ostringstream out;
  out << std::fixed << std::setprecision(1) << "        inside it   to other nodes\n";
  for (const auto& [name, route] :
       {std::pair("GPUs", Route::rings), std::pair("CPUs", Route::relays)}) {
    const Traffic traffic = estimate_traffic(settings, parameters, ranks, ranks_per_machine, route);
    out << name << std::setw(13) << traffic.inside / kMib << std::setw(17) << traffic.between / kMib
        << '\n';
  }
  return out.str();
}

}  // namespace

Checked check(const Config& config, const CheckOptions& options) {
  const int ranks = options.ranks.value_or(implied_ranks(Cursor(Access::root(config))));
  const int ranks_per_machine = options.ranks_per_machine.value_or(ranks);
  if (ranks % ranks_per_machine != 0) {
    throw UsageError("--ranks-per-node " + std::to_string(ranks_per_machine) +
                     " does not divide the " + std::to_string(ranks) +
                     " ranks; give --ranks a multiple of it");
  }
  Resolved resolved = resolve(config, {.world_size = ranks,
                                       .knows_ranks = options.ranks || ranks > 1,
                                       .ranks_per_machine = ranks_per_machine,
                                       .allow_auto = true,
                                       .strict = options.strict});
  if (!options.ranks && ranks > 1) {
    resolved.remarks.push_back(
        {LogLevel::notice, "the batch sizes fit only " + std::to_string(ranks) + " ranks"});
  }
  std::vector<std::string> autos;
  collect_autos(Cursor(Access::root(resolved.config)), &root_key(), autos);
  if (!autos.empty()) {
    resolved.remarks.push_back(
        {LogLevel::notice, "these config keys are left \"auto\": " + join(autos, ", ")});
  }
  std::optional<MemoryReport> memory;
  if (options.parameters) {
    memory = MemoryReport{.use = estimate_memory(resolved.settings, *options.parameters, ranks)};
    if (resolved.settings.zero.auto_placement) {
      resolved.remarks.push_back(
          {LogLevel::notice,
           "the placement is automatic, so the estimate is for full CPU offload"});
    }
    if (precision_text(Cursor(Access::root(resolved.config))).starts_with("auto")) {
      resolved.remarks.push_back(
          {LogLevel::notice, "the precision is \"auto\", so the estimate is for fp32"});
    }
  }
  std::string summary = summary_of(resolved, ranks);
  const auto straddles = [&](std::optional<int> size) {
    if (!size || *size % ranks_per_machine == 0 || ranks_per_machine % *size == 0) return false;
    resolved.remarks.push_back(
        {LogLevel::warning, "groups of " + std::to_string(*size) + " ranks straddle nodes of " +
                                std::to_string(ranks_per_machine) +
                                ", so their traffic crosses the network and is not estimated; "
                                "choose a divisor or a multiple of that"});
    return true;
  };
  const bool is_aligned = !straddles(resolved.settings.zero.shard_size) &&
                          !straddles(resolved.settings.zero.secondary_shard_size);
  std::string traffic;
  if (memory && ranks > 1 && is_aligned)
    traffic = traffic_table(resolved.settings, *options.parameters, ranks, ranks_per_machine);
  return {std::move(resolved), std::move(summary), memory, std::move(traffic)};
}

int64_t parse_parameter_count(std::string_view text) {
  const double factor = text.empty() ? 0 : suffix_factor(text.substr(text.size() - 1));
  const auto number = parse_number(text.substr(0, text.size() - (factor > 0))).to_number();
  const double count = number.value_or(0) * (factor > 0 ? factor : 1);
  // Without a suffix, a fraction is more likely a count in billions or with a separator.
  if (count < 1 || count > 1e15 || (factor == 0 && count != std::floor(count))) {
    throw UsageError(brief({std::string(text)}) +
                     " is no count of parameters; write one from 1 to 1e15, like 350M or 7e9");
  }
  return std::llround(count);
}

}  // namespace tessera::config
