#include <cstdlib>
#include <filesystem>
#include <limits>

#include "integrations/command/commands.h"
#include "integrations/command/options.h"
#include "integrations/launch/launch.h"
#include "integrations/train/train.h"
#include "tessera/error.h"

namespace tessera::command {
namespace {

constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

/// Whether a launcher has already made this process one of `ranks`.
bool is_one_of(int ranks) {
  const char* size = std::getenv("WORLD_SIZE");
  if (size == nullptr || std::getenv("RANK") == nullptr) return false;
  if (size == std::to_string(ranks)) return true;
  throw UsageError("--ranks is " + std::to_string(ranks) +
                   ", but a launcher has set WORLD_SIZE=" + size + "; leave --ranks out");
}

int relaunch(const Arguments& arguments, int ranks) {
  Arguments command = {std::filesystem::read_symlink("/proc/self/exe"), "train"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return tessera::launch(ranks, command);
}

}  // namespace

int train(const Arguments& arguments) {
  training::Request request;
  std::string config_path;
  std::vector<std::string> assignments;
  int ranks = 0;
  Options options(
      "Usage: tessera train --config FILE --data FILE --steps N --output DIR [OPTION...]\n\n"
      "Trains a GPT from scratch on the bytes of a text file.");
  const auto required = [](auto& value, const char* name) {
    return po::value(&value)->required()->value_name(name);
  };
  const auto defaulted = [](auto& value, const char* name) {
    return po::value(&value)->default_value(value)->value_name(name);
  };
  auto add = options.add();
  add("config", required(config_path, "FILE"), "a DeepSpeed config");
  add("data", required(request.data, "FILE"), "the text to learn");
  add("steps", required(request.steps, "N"), "optimizer steps to run");
  add("output", required(request.output, "DIR"), "the folder for metrics.jsonl and checkpoints");
  add("model", po::value(&request.model)->value_name("SPEC"),
      "the model's shape, by default gpt:layers=4,width=128,heads=4,vocab=256");
  add("seq-len", defaulted(request.seq_len, "N"), "tokens per sequence");
  add("ranks", po::value(&ranks)->value_name("N"),
      "processes to start on this machine; by default one, or those of the launcher");
  add("seed", defaulted(request.seed, "N"), "decides the initial weights and the batches");
  add("sample", defaulted(request.sample_bytes, "N"), "bytes of text to generate at the end");
  add("save-every", po::value(&request.save_every)->value_name("N"),
      "save after every N steps, and at the end");
  add("keep-last", defaulted(request.keep_last, "N"), "checkpoints to keep; 0 keeps all");
  add("resume", po::bool_switch(&request.resume),
      "go on from the latest checkpoint, if there is one");
  options.add_assignments(assignments);
  if (!options.parse(arguments)) return 0;

  require_range("--steps", request.steps, 1, kMaxCount);
  require_range("--keep-last", request.keep_last, 0, kMaxCount);
  if (options.given("save-every")) require_range("--save-every", request.save_every, 1, kMaxCount);
  require_range("--sample", request.sample_bytes, 0, kMaxCount);
  if (options.given("ranks")) require_range("--ranks", ranks, 1, kMaxLocalRanks);
  request.config = load_config(config_path, assignments);

  if (!options.given("ranks") || is_one_of(ranks)) {
    training::run(request, training::Ranks::from_environment);
  } else if (ranks == 1) {
    training::run(request, training::Ranks::single_process);
  } else {
    if (!std::filesystem::is_regular_file(config_path)) {
      throw UsageError("every rank reads --config, so it must be a file, not a pipe");
    }
    training::make_plan(request, {.world_size = ranks});  // Refuses once, not once per rank.
    return relaunch(arguments, ranks);
  }
  return 0;
}

}  // namespace tessera::command
