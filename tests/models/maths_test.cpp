// Each architecture against a plain statement of it: in fp64, a head and a position at a time.

#include <tessera/token_dataset.h>

#include <cmath>
#include <numbers>

#include "tests/models/tiny.h"
#include "tests/models/token_bytes.h"

namespace tessera::testing {
namespace {

/// Of one head, [time, size] each.
at::Tensor plain_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           double scale, int64_t window) {
  std::vector<at::Tensor> rows;
  for (int64_t t = 0; t < q.size(0); ++t) {
    const int64_t first = std::max<int64_t>(0, t + 1 - window);
    const at::Tensor shares = (k.slice(0, first, t + 1).mv(q[t]) * scale).exp();
    rows.push_back(v.slice(0, first, t + 1).t().mv(shares / shares.sum()));
  }
  return torch::stack(rows);
}

at::Tensor plain_rotation(const at::Tensor& head, double theta, double slowdown) {
  at::Tensor turned = head.clone();
  const auto x = head.accessor<double, 2>();
  auto y = turned.accessor<double, 2>();
  const int64_t half = head.size(1) / 2;
  for (int64_t t = 0; t < head.size(0); ++t) {
    for (int64_t i = 0; i < half; ++i) {
      const double angle = t / slowdown / std::pow(theta, 1.0 * i / half);
      y[t][i] = x[t][i] * std::cos(angle) - x[t][i + half] * std::sin(angle);
      y[t][i + half] = x[t][i] * std::sin(angle) + x[t][i + half] * std::cos(angle);
    }
  }
  return turned;
}

at::Tensor plain_head(const TinyFolder& tiny, const at::Tensor& x) {
  const at::Tensor* head = tiny.weights.find("lm_head.weight");
  return x.mm((head != nullptr ? *head : *tiny.weights.front()).to(at::kDouble).t());
}

at::Tensor plain_llama(const TinyFolder& tiny, const at::Tensor& tokens) {
  std::string prefix = "model.";
  const auto get = [&](const std::string& name) {
    return tiny.weights[prefix + name].to(at::kDouble);
  };
  const auto linear = [&](const std::string& name, const at::Tensor& x) {
    const at::Tensor y = x.mm(get(name + ".weight").t());
    return tiny.weights.contains(prefix + name + ".bias") ? y + get(name + ".bias") : y;
  };
  const auto norm = [&](const std::string& name, const at::Tensor& x) {
    return get(name + ".weight") * x / (x.square().mean(1, true) + 0.01).sqrt();
  };
  const double slowdown = tiny.config.get("rope_scaling.factor", 1.0);
  at::Tensor x = get("embed_tokens.weight").index_select(0, tokens);
  for (int layer = 0; layer < 2; ++layer) {
    prefix = c10::str("model.layers.", layer, ".");
    at::Tensor y = norm("input_layernorm", x);
    const auto q = linear("self_attn.q_proj", y).split(6, 1);
    const auto k = linear("self_attn.k_proj", y).split(6, 1);
    const auto v = linear("self_attn.v_proj", y).split(6, 1);
    std::vector<at::Tensor> heads(q.size());
    for (size_t h = 0; h < q.size(); ++h) {
      const size_t shared = h * k.size() / q.size();
      heads[h] = plain_attention(plain_rotation(q[h], 50, slowdown),
                                 plain_rotation(k[shared], 50, slowdown), v[shared],
                                 1 / std::sqrt(6), tiny.config.get("sliding_window", 99));
    }
    x = x + linear("self_attn.o_proj", torch::cat(heads, 1));
    y = norm("post_attention_layernorm", x);
    const at::Tensor gate = linear("mlp.gate_proj", y);
    x = x + linear("mlp.down_proj", gate / (1 + (-gate).exp()) * linear("mlp.up_proj", y));
  }
  prefix = "model.";
  return plain_head(tiny, norm("norm", x));
}

at::Tensor plain_gpt2(const TinyFolder& tiny, const at::Tensor& tokens) {
  std::string prefix = "transformer.";
  const auto get = [&](const std::string& name) {
    return tiny.weights[prefix + name].to(at::kDouble);
  };
  const auto linear = [&](const std::string& name, const at::Tensor& x) {
    return x.mm(get(name + ".weight")) + get(name + ".bias");
  };
  const auto norm = [&](const std::string& name, const at::Tensor& x) {
    const at::Tensor y = x - x.mean(1, true);
    return get(name + ".weight") * y / (y.square().mean(1, true) + 0.01).sqrt() +
           get(name + ".bias");
  };
  at::Tensor x =
      get("wte.weight").index_select(0, tokens) + get("wpe.weight").slice(0, 0, tokens.size(0));
  for (int layer = 0; layer < 2; ++layer) {
    prefix = c10::str("transformer.h.", layer, ".");
    double scale = tiny.config.get("scale_attn_weights", true) ? 0.5 : 1;
    if (tiny.config.get("scale_attn_by_inverse_layer_idx", false)) scale /= layer + 1;
    const auto parts = linear("attn.c_attn", norm("ln_1", x)).split(4, 1);
    std::vector<at::Tensor> heads(3);
    for (size_t h = 0; h < 3; ++h) {
      heads[h] = plain_attention(parts[h], parts[3 + h], parts[6 + h], scale, 99);
    }
    x = x + linear("attn.c_proj", torch::cat(heads, 1));
    const at::Tensor y = linear("mlp.c_fc", norm("ln_2", x));
    const at::Tensor gelu =
        y / 2 * (1 + (std::sqrt(2 / std::numbers::pi) * (y + 0.044715 * y.pow(3))).tanh());
    x = x + linear("mlp.c_proj", tiny.config.contains("activation_function") ? y.relu() : gelu);
  }
  prefix = "transformer.";
  return plain_head(tiny, norm("ln_f", x));
}

template <class Statement>
void expect_logits(const char* base, const std::vector<std::string>& settings, Statement plain) {
  const TinyFolder tiny(base, settings);
  const at::Tensor tokens = some_tokens(2, 9);
  const at::Tensor expected = torch::stack({plain(tiny, tokens[0]), plain(tiny, tokens[1])});
  EXPECT_TRUE(near(tiny.plain()->forward(tokens), expected.to(at::kFloat)))
      << c10::Join(" ", settings);
}

TEST(Llama, MatchesItsPlainStatement) {
  expect_logits(kTinyLlama, {}, plain_llama);
  expect_logits(kTinyLlama, {"num_key_value_heads=4", "tie_word_embeddings=true"}, plain_llama);
  expect_logits(kTinyLlama, {"attention_bias=true", "mlp_bias=true"}, plain_llama);
  expect_logits(kTinyLlama, {"rope_scaling.type=linear", "rope_scaling.factor=3"}, plain_llama);
  expect_logits(kTinyLlama, {"model_type=mistral", "sliding_window=4"}, plain_llama);
  expect_logits(kTinyLlama, {"model_type=qwen2", "num_key_value_heads=1"}, plain_llama);
}

TEST(Gpt2, MatchesItsPlainStatement) {
  expect_logits(kTinyGpt2, {}, plain_gpt2);
  expect_logits(kTinyGpt2, {"activation_function=relu", "tie_word_embeddings=false"}, plain_gpt2);
  expect_logits(kTinyGpt2, {"scale_attn_weights=false", "scale_attn_by_inverse_layer_idx=true"},
                plain_gpt2);
}

TEST(Dropout, ActsOnlyInTrainingAndUnlessTurnedOff) {
  const at::Tensor tokens = some_tokens(2, 9);
  for (const auto& [base, setting] : {std::pair{kTinyGpt2, "embd_pdrop=0.5"},
                                      {kTinyGpt2, "attn_pdrop=0.5"},
                                      {kTinyGpt2, "resid_pdrop=0.5"},
                                      {kTinyLlama, "attention_dropout=0.5"}}) {
    const at::Tensor without = TinyFolder(base).plain()->forward(tokens);
    const TinyFolder tiny(base, {setting});
    const auto model = tiny.plain();
    EXPECT_FALSE(near(model->forward(tokens), without, 1e-2)) << setting;
    model->eval();
    EXPECT_TRUE(near(model->forward(tokens), without)) << setting;
    const auto off = from_pretrained(tiny.path(), {.dropout = false, .deferred = false});
    EXPECT_TRUE(near(off->forward(tokens), without)) << setting;
  }
}

TEST(TheLoss, IsAMeanOverTheTargetsOfATokenFileThatAreNotMasked) {
  const TinyFolder tiny(kTinyLlama);
  std::ofstream(tiny.path() / "tokens") << test::token_bytes(19, {3, 4 | test::kMasked, 5, 6});
  TokenDataset dataset(tiny.path() / "tokens", 4);
  EXPECT_EQ(dataset.size(), 1);
  EXPECT_EQ(dataset.vocab(), 19);
  const auto example = dataset.get(0);
  const at::Tensor inputs = example.data.unsqueeze(0);
  const auto model = tiny.plain();
  const at::Tensor odds = model->forward(torch::tensor({{3, 4, 5}}))[0].log_softmax(1);
  EXPECT_TRUE(
      near(model->loss(inputs, example.target.unsqueeze(0)), -(odds[1][5] + odds[2][6]) / 2));

  const at::Tensor nothing = model->loss(inputs, torch::full_like(inputs, kIgnoredTarget));
  nothing.backward();
  EXPECT_EQ(nothing.item<float>(), 0);
  EXPECT_EQ(model->parameters().back().grad().abs().sum().item<float>(), 0);
}

TEST(ALanguageModel, RefusesTokensThatItCannotTake) {
  const auto model = TinyFolder(kTinyGpt2).plain();
  EXPECT_THAT(refusal([&] { model->forward(some_tokens(1, 17)); }), HasSubstr("16 positions"));
  EXPECT_THAT(refusal([&] { model->forward(some_tokens(1, 4)[0]); }), HasSubstr("[batch, time]"));
  EXPECT_THAT(refusal([&] { model->loss(some_tokens(1, 4), some_tokens(1, 3)); }),
              HasSubstr("give each token a target"));
}

}  // namespace
}  // namespace tessera::testing
