#include "integrations/flags.h"

#include "tessera/error.h"
#include "tessera/trainer_arguments.h"

namespace tessera {
namespace {

/// Leaves `field` alone unless the flag is given, so that what it holds is the default.
template <class T, class Field>
po::typed_value<T>* stored_in(Field& field, const char* name) {
  return po::value<T>()->value_name(name)->notifier([&field](const T& value) { field = value; });
}

po::typed_value<bool>* switched_to(bool value, bool& field) {
  return po::bool_switch()->notifier([&field, value](bool given) {
    if (given) field = value;
  });
}

template <class Take>
po::typed_value<std::string>* text_for(const char* name, Take take) {
  return po::value<std::string>()->value_name(name)->notifier(take);
}

Precision precision_named(const std::string& name) {
  if (name == "fp32") return Precision::fp32;
  if (name == "bf16") return Precision::bf16;
  if (name == "fp16") return Precision::fp16;
  throw UsageError("--precision is '" + name + "'; choose fp32, bf16 or fp16");
}

}  // namespace

void TrainerArguments::add_flags(po::options_description& flags) {
  const auto count = [](auto& field) { return stored_in<int64_t>(field, "N"); };
  const auto real = [](auto& field) { return stored_in<double>(field, "X"); };
  const auto append = [this](const std::vector<std::string>& given) {
    assignments.insert(assignments.end(), given.begin(), given.end());
  };
  auto add = flags.add_options();
  add("config",
      text_for("FILE", [this](const std::string& path) { config = Config::from_file(path); }),
      "a DeepSpeed config");
  add("set", po::value<std::vector<std::string>>()->value_name("KEY=VALUE")->notifier(append),
      kSetFlagHelp);
  add("output", stored_in<std::string>(output, "DIR"), "the folder for metrics and checkpoints");
  add("steps", count(steps), "train until this step");
  add("epochs", count(epochs), "train until the data has been seen this often");
  add("batch-size", count(batch_size), "samples in a step, on all ranks");
  add("micro-batch-size", count(micro_batch_size), "samples in one forward of one rank");
  add("accumulation-steps", count(accumulation_steps), "micro-batches of one rank in a step");
  add("learning-rate", real(learning_rate), "the rate, or the peak of a warm-up");
  add("weight-decay", real(weight_decay), "the optimizer's weight decay");
  add("warmup-steps", count(warmup_steps), "updates over which the rate rises");
  add("gradient-clipping", real(gradient_clipping), "the limit on the gradient norm; 0 is off");
  add("precision",
      text_for("NAME", [this](const std::string& name) { precision = precision_named(name); }),
      "fp32, bf16 or fp16");
  add("seed", count(seed), "decides the order of the samples");
  add("no-shuffle", switched_to(false, shuffle), "take the samples in their order");
  add("drop-last", switched_to(true, drop_last), "leave out an epoch's short last step");
  add("fetch-ahead", switched_to(true, fetch_ahead), "read the next batch on another thread");
  add("eval-every", count(eval_every), "evaluate after every N steps, and at the end");
  add("eval-batch-size", count(eval_batch_size), "samples in one forward of an evaluation");
  add("best-metric", stored_in<std::string>(best_metric, "NAME"),
      "keep the best checkpoint by this: loss, min:NAME or max:NAME");
  add("patience", count(patience), "stop after N evaluations that do not improve it");
  add("min-delta", real(min_delta), "how much an evaluation has to improve it for --patience");
  add("save-every", count(save_every), "save after every N steps, and at the end");
  add("keep-last", count(keep_last), "checkpoints to keep; 0 keeps all");
  add("resume", switched_to(true, resume), "go on from the latest checkpoint, if there is one");
  add("deterministic", switched_to(true, deterministic),
      "use only kernels that give the same bits in every run");
  for (const char* name : kLocalRankFlags) {
    add(name, text_for("N", check_local_rank), "from a launcher, which must set LOCAL_RANK too");
  }
}

bool TrainerArguments::parse(int argc, const char* const* argv) {
  po::options_description flags = flags_with_help("Options");
  add_flags(flags);
  try {
    po::variables_map values;
    return parse_flags(po::command_line_parser(argc, argv), flags, /*positional=*/{}, values);
  } catch (const po::error& error) {
    throw UsageError(std::string(error.what()) + "; see --help");
  }
}

}  // namespace tessera
