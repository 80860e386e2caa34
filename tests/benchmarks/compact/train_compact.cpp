// One run of `./dev bench compact`, which prints its figures as JSON. The weights and gradients are
// bf16, but a copy of the model computes in fp32, since few CPUs are fast in bf16.

#include <tessera/language_model.h>
#include <tessera/tessera.h>
#include <tessera/token_dataset.h>
#include <torch/torch.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <numbers>
#include <random>

namespace tessera::bench {
namespace {

using Json = nlohmann::json;
using Tensors = std::vector<at::Tensor>;
using Update = std::function<void(const Tensors& gradients)>;

/// A loss of the first half of its inputs, whose gradients are the second.
struct GivenGradients : torch::autograd::Function<GivenGradients> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList both) {
    context->save_for_backward(both.slice(both.size() / 2).vec());
    return at::zeros({});
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& /*one*/) {
    Tensors gradients = context->get_saved_variables();
    gradients.resize(2 * gradients.size());
    return gradients;
  }
};

class Run {
 public:
  explicit Run(Json job)
      : job_(std::move(job)), wide_(make_model()), weights_(wide_->parameters()) {
    for (const at::Tensor& each : weights_)
      first_.push_back(each.data().copy_(each.to(at::kBFloat16)).clone());
  }

  Json train() {
    const Update update = job_["bits"].is_null() ? rounding_to_nearest() : by_engine();
    TokenDataset text(job_["train"].get<std::string>(), job_["length"]);
    std::mt19937_64 order(job_["seed"].get<uint64_t>());
    Json losses = Json::array({{0, evaluate()}});
    for (step_ = 0; step_ < job_["steps"];) {
      wide_->zero_grad();
      loss_of(text, [&] { return order() % *text.size(); }).backward();
      Tensors gradients;
      for (const at::Tensor& each : weights_) gradients.push_back(each.grad().to(at::kBFloat16));
      update(gradients);
      if (++step_ % job_["evaluate_every"].get<int64_t>() == 0)
        losses.push_back({step_, evaluate()});
    }
    double changed = 0;
    double all = 0;
    for (size_t i = 0; i < weights_.size(); ++i) {
      changed += weights_[i].ne(first_[i]).sum().item<double>();
      all += static_cast<double>(first_[i].numel());
    }
    const at::Tensor rows = (weights_[0].detach() - first_[0]).norm(2, 1);
    const auto* first_row = rows.const_data_ptr<float>();
    return {{"losses", losses},
            {"changed", changed / all},
            {"rows", std::vector(first_row, first_row + rows.numel())}};
  }

 private:
  static constexpr double kDecay = 0.01;

  std::shared_ptr<LanguageModel> make_model() const {
    torch::manual_seed(job_["seed"].get<uint64_t>());
    const PretrainedOptions options{.dropout = false, .deferred = false};
    const Json& model = job_["model"];
    return model.is_string() ? from_pretrained(model.get<std::string>(), options)
                             : from_model_config(Config::from_string(model.dump()), options);
  }

  /// Constant without a warm-up, and otherwise a cosine down to a tenth.
  double share_of_rate(int64_t update) const {
    const double warm_up = job_["warm_up"];
    const auto step = static_cast<double>(update + 1);
    if (warm_up == 0 || step < warm_up) return warm_up == 0 ? 1 : step / warm_up;
    return 0.55 + 0.45 * std::cos(std::numbers::pi * (step - warm_up) /
                                  (job_["steps"].get<double>() - warm_up));
  }

  Update by_engine() {
    const Config config = Config::from_string("{train_batch_size: 1, optimizer: {type: 'AdamW'}}")
                              .set("optimizer.params.lr", job_["rate"].get<double>())
                              .set("optimizer.params.weight_decay", kDecay)
                              .set("bf16.enabled", true)
                              .set("data_types.grad_accum_dtype", "bf16")
                              .set("tessera.master_bits", job_["bits"][0].get<int>())
                              .set("tessera.moment_bits", job_["bits"][1].get<int>())
                              .set("tessera.rounding_seed", job_["seed"].get<int>());
    const std::shared_ptr<LanguageModel> model = make_model();
    const auto engine = std::make_shared<Engine>(Engine::initialize(
        model, config,
        {.scheduler = ScheduleFunction([this](int64_t update) { return share_of_rate(update); }),
         .device = at::kCPU,
         .log = [](LogLevel, std::string_view) {}}));
    return [this, model, engine](const Tensors& gradients) {
      Tensors both = model->parameters();
      both.insert(both.end(), gradients.begin(), gradients.end());
      engine->backward(
          engine->forward([&] { return GivenGradients::apply(at::TensorList(both)); }));
      engine->step();
      for (size_t i = 0; i < weights_.size(); ++i) weights_[i].data().copy_(both[i].data());
    };
  }

  /// Plain LibTorch, with bf16 weights and moments as DeepSpeed keeps them.
  Update rounding_to_nearest() {
    Tensors means, squares;
    for (const at::Tensor& each : first_) {
      means.push_back(at::zeros_like(each));
      squares.push_back(at::zeros_like(each));
    }
    return [this, means, squares](const Tensors& gradients) {
      const at::NoGradGuard no_grad;
      Tensors wide;
      for (size_t i = 0; i < weights_.size(); ++i)
        wide.push_back(weights_[i].grad().copy_(gradients[i]));
      torch::nn::utils::clip_grad_norm_(weights_, 1);
      const Tensors steps(wide.size(), at::scalar_tensor(step_ + 1, at::kFloat));
      at::_fused_adamw_(weights_, wide, means, squares, {}, steps,
                        job_["rate"].get<double>() * share_of_rate(step_), 0.9, 0.999, kDecay, 1e-8,
                        /*amsgrad=*/false, /*maximize=*/false);
      for (const Tensors* all : {&std::as_const(weights_), &means, &squares}) {
        for (const at::Tensor& each : *all) each.copy_(each.to(at::kBFloat16));
      }
    };
  }

  at::Tensor loss_of(TokenDataset& text, const std::function<size_t()>& next_index) const {
    Tensors tokens, targets;
    for (int i = 0; i < job_["batch"]; ++i) {
      const torch::data::Example<> example = text.get(next_index());
      tokens.push_back(example.data);
      targets.push_back(example.target);
    }
    return wide_->loss(at::stack(tokens), at::stack(targets));
  }

  double evaluate() const {
    const at::NoGradGuard no_grad;
    TokenDataset text(job_["evaluation"].get<std::string>(), job_["length"]);
    const size_t batches = job_["evaluation_batches"];
    const size_t stride = *text.size() / (batches * job_["batch"].get<size_t>());
    size_t index = 0;
    double sum = 0;
    for (size_t i = 0; i < batches; ++i)
      sum += loss_of(text, [&] { return stride * index++; }).item<double>();
    return sum / static_cast<double>(batches);
  }

  Json job_;
  std::shared_ptr<LanguageModel> wide_;
  Tensors weights_;
  Tensors first_;
  int64_t step_ = 0;
};

}  // namespace
}  // namespace tessera::bench

int main() {
  try {
    std::cout << tessera::bench::Run(nlohmann::json::parse(std::cin)).train() << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "train_compact: " << error.what() << '\n';
    return 1;
  }
}
