// Fine-tunes LoRA adapters over frozen weights:
//
//   tessera launch --ranks 2 -- example_lora MODEL_FOLDER TOKEN_FILE --output DIR [--steps N ...]
//
// DIR/adapter gets the adapters for PEFT, and DIR/model the model with them merged in. Without a
// folder and a file, it teaches a tiny random Llama to count.

#include <tessera/language_model.h>
#include <tessera/tessera.h>
#include <tessera/token_dataset.h>
#include <tessera/trainer.h>
#include <torch/torch.h>

#include <algorithm>
#include <iostream>
#include <string_view>

namespace {

constexpr const char* kTinyLlama = R"({
  "model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 64,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
  "initializer_range": 0.2
})";

struct Counting {
  static tessera::TokenBatch get_batch(const tessera::Task::Indices& indices) {
    const torch::Tensor starts =
        torch::tensor(std::vector<int64_t>(indices.begin(), indices.end()));
    const torch::Tensor tokens = starts.unsqueeze(1) + torch::arange(8);
    return {tokens % 32, (tokens + 1) % 32};
  }
  static std::optional<size_t> size() { return 32; }
};

tessera::PackedDataset open_tokens(const std::filesystem::path& path, int64_t length,
                                   int64_t vocab) {
  tessera::PackedDataset data(path, length);
  data.require_vocab(vocab);  // Refuses another tokenizer's file.
  return data;
}

struct Progress : tessera::TrainerCallback {
  void on_step(tessera::Trainer& trainer, const tessera::StepReport& report) override {
    last_loss = report.loss;
    if (report.step == 1) first_loss = report.loss;
    if (trainer.engine().rank() == 0 && (report.step == 1 || report.step % 10 == 0)) {
      std::cout << "step " << report.step << ": loss " << report.loss << std::endl;
    }
  }

  double first_loss = 0;
  double last_loss = 0;
};

int run(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]).starts_with("--local")) {
    std::rotate(argv + 1, argv + 2, argv + argc);  // A launcher puts --local_rank first.
  }
  const bool real = argc > 2 && argv[1][0] != '-';
  const std::filesystem::path folder = real ? argv[1] : "";
  const std::filesystem::path tokens = real ? argv[2] : "";
  if (real) argv[2] = argv[0];

  // Frozen weights have no gradients and no optimizer state, and stage 3 shards what is left.
  tessera::TrainerArguments arguments{.config = tessera::Config::from_string(R"({
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 3}
  })")};
  if (!(real ? arguments.parse(argc - 2, argv + 2) : arguments.parse(argc, argv))) return 0;
  if (real && arguments.output.empty()) throw tessera::UsageError("name a folder with --output");
  if (!arguments.learning_rate && !arguments.config.contains("optimizer")) {
    arguments.learning_rate = real ? 2e-4 : 1e-2;
  }
  if (!real && !arguments.steps && !arguments.epochs) arguments.steps = 40;

  torch::manual_seed(arguments.seed);
  const tessera::PretrainedOptions options{.lora = tessera::LoraOptions{.rank = 8, .alpha = 16}};
  const auto model =
      real ? tessera::from_pretrained(folder, options)
           : tessera::from_model_config(tessera::Config::from_string(kTinyLlama), options);

  // Weighing each batch by its targets keeps masked prompts from skewing the mean.
  const auto score = [&](const tessera::TokenBatch& batch) {
    return tessera::Score{.loss = model->loss(batch), .weight = batch.weight()};
  };
  const int64_t length = std::min<int64_t>(128, model->positions());
  const auto progress = std::make_shared<Progress>();
  tessera::Trainer trainer(
      model, arguments,
      {.training = real ? tessera::Task(open_tokens(tokens, length, model->vocab()), score)
                        : tessera::Task(Counting(), score),
       .callbacks = {progress}});
  trainer.train();

  if (!arguments.output.empty()) {
    tessera::save_adapter(trainer.engine(), arguments.output / "adapter");
    tessera::save_pretrained(trainer.engine(), arguments.output / "model");
  }
  return real || progress->last_loss < progress->first_loss ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const tessera::Error& error) {
    std::cerr << "example_lora: " << error.what() << '\n';
    return 1;
  }
}
