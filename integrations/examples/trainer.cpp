// A classifier on a LibTorch dataset, with the Trainer's flags beside one of its own:
//
//   tessera launch --ranks 2 -- example_trainer --width 32 --epochs 9 --output runs/rings

#include <tessera/trainer.h>
#include <torch/torch.h>

#include <boost/program_options.hpp>
#include <iostream>

namespace po = boost::program_options;

/// Points in the plane, each labelled by whether it lies outside the unit circle.
struct Rings : torch::data::Dataset<Rings> {
  explicit Rings(int64_t count) : points(torch::randn({count, 2})) {}

  torch::data::Example<> get(size_t index) override {
    const torch::Tensor point = points[static_cast<int64_t>(index)];
    return {point, point.norm().gt(1).to(torch::kLong)};
  }
  std::optional<size_t> size() const override { return points.size(0); }

  torch::Tensor points;
};

struct Printer : tessera::TrainerCallback {
  void on_evaluation(tessera::Trainer& trainer, const tessera::Metrics& metrics) override {
    if (trainer.engine().rank() != 0) return;
    std::cout << "step " << trainer.engine().global_steps() << ": accuracy "
              << metrics.at("accuracy") << '\n';
  }
};

int main(int argc, char** argv) try {
  tessera::TrainerArguments arguments{.epochs = 5, .batch_size = 60, .learning_rate = 0.02};
  int64_t width = 64;
  po::options_description flags("Options");
  flags.add_options()("help", "print this help")("width", po::value(&width), "of the hidden layer");
  arguments.add_flags(flags);
  po::variables_map given;
  po::store(po::parse_command_line(argc, argv, flags), given);
  po::notify(given);
  if (given.count("help") != 0) {
    std::cout << flags;
    return 0;
  }

  torch::manual_seed(0);  // Every rank has the whole of the data, and takes its share.
  torch::nn::Sequential model(torch::nn::Linear(2, width), torch::nn::GELU(),
                              torch::nn::Linear(width, 2));
  const auto score = [&](const torch::Tensor& points, const torch::Tensor& labels) {
    const torch::Tensor logits = model->forward(points);
    const auto accuracy = logits.argmax(1).eq(labels).to(torch::kFloat).mean().item<double>();
    return tessera::Score{.loss = torch::cross_entropy_loss(logits, labels),
                          .metrics = {{"accuracy", {accuracy}}}};
  };
  tessera::Trainer trainer(model, arguments,
                           {.training = tessera::Task(Rings(2000), score),
                            .evaluation = tessera::Task(Rings(501), score),
                            .callbacks = {std::make_shared<Printer>()}});
  trainer.train();
  return trainer.evaluate(tessera::Task(Rings(500), score)).at("accuracy") > 0.9 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
