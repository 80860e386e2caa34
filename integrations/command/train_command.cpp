#include <iostream>

#include "engine/world/environment.h"
#include "integrations/command/commands.h"
#include "integrations/command/options.h"
#include "integrations/command/relaunch.h"
#include "integrations/command/train/lora_flag.h"
#include "integrations/command/train/train.h"
#include "integrations/launch/launch.h"

namespace tessera::command {

int train(const Arguments& arguments) {
  constexpr int64_t kMostTimeoutSeconds = 1'000'000;
  training::Request request;
  int ranks = 0;
  Options options(
      "Usage: tessera train --data FILE --steps N|--epochs N --output DIR [OPTION...]\n\n"
      "Trains a GPT from scratch, or fine-tunes a Hugging Face model or an export.");
  auto add = options.add();
  add("data", po::value(&request.data)->required()->value_name("FILE"),
      "a token file, or for the built-in GPT also text");
  add("eval-data", po::value(&request.eval_data)->value_name("FILE"), "the same, to evaluate on");
  add("model", po::value(&request.model)->value_name("MODEL"),
      "a Hugging Face folder, a .pt2 file, or a GPT's shape; by default "
      "gpt:layers=4,width=128,heads=4,vocab=256");
  add("eval-model", po::value(&request.eval_model)->value_name("FILE"),
      "a second .pt2 file of the model, exported in evaluation mode");
  add("lora",
      po::value<std::string>()
          ->implicit_value("", "")
          ->value_name("SETTINGS")
          ->notifier([&](const std::string& text) { request.lora = training::parse_lora(text); }),
      "train LoRA adapters alone: rank=8,alpha=16,targets=q_proj+v_proj,dropout=0, each optional");
  add("base-model", po::value(&request.base_model)->value_name("FOLDER"),
      "where --model is a PEFT adapter, its base model");
  add("seq-len", defaulted(request.seq_len, "N"), "tokens per sequence");
  add("ranks", po::value(&ranks)->value_name("N"),
      "processes to start on this machine; by default one, or those of the launcher");
  add("timeout", defaulted(request.timeout_seconds, "SECONDS"),
      "how long a rank waits for another before the run fails");
  add("no-dropout", po::bool_switch(&request.no_dropout), "turn the model's dropout off");
  add("export", po::bool_switch(&request.exports),
      "write a Hugging Face folder of the built-in GPT too, or with the adapters merged");
  add("sample", defaulted(request.sample_bytes, "N"), "bytes of text to generate at the end");
  request.arguments.add_flags(options.described());
  if (!options.parse(arguments)) return 0;

  if (request.arguments.output.empty()) throw po::required_option("--output");
  if (!options.given("steps") && !options.given("epochs")) {
    throw po::error("give --steps or --epochs");
  }
  require_range("--timeout", request.timeout_seconds, 1, kMostTimeoutSeconds);
  require_range("--sample", request.sample_bytes, 0);
  if (options.given("ranks")) require_range("--ranks", ranks, 1, kMaxLocalRanks);

  if (!options.given("ranks") || is_launched_as_one_of(ranks)) {
    training::run(request, training::Ranks::from_environment);
    return 0;
  }
  if (const int tasks = launched_tasks(); tasks > 1) {
    std::cerr << "tessera: notice: --ranks makes this a run of its own; leave it out to make one "
                 "run of the launcher's "
              << tasks << " tasks\n";
  }
  if (ranks > 1) {
    return relaunch("train", arguments, options, ranks,
                    [&] { training::rehearse(request, ranks); });
  }
  training::run(request, training::Ranks::single_process);
  return 0;
}

}  // namespace tessera::command
