#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <tessera/language_model.h>

#include "tests/engine/harness/nets.h"
#include "tests/multi_gpu/fixture.h"

// Models that keep a GPU busy while the host runs ahead, so that a missing wait shows. Their data
// is on the device from the start, since an upload would make the host wait.
namespace tessera::testing {

/// Each batch is a window of a net's data, and begins at one of this many rows.
inline constexpr int64_t kBatchStarts = 61;

inline at::Tensor window_of(const at::Tensor& data, const Batch& batch) {
  const int64_t start = (batch.step * 17 + batch.slot * 8) % kBatchStarts;
  return data.narrow(0, start, data.size(0) - kBatchStarts);
}

inline at::Tensor normal_data(std::vector<int64_t> sizes) {
  sizes[0] += kBatchStarts;
  return at::randn(sizes, at::detail::createCPUGenerator(1)).to(device());
}

/// 59M parameters.
inline Config gpt_config() {
  return Config::from_string(R"({model_type: "gpt2", n_positions: 512})")
      .set("n_layer", sized(4, 2))
      .set("n_embd", sized(1024, 32))
      .set("n_head", sized(16, 2))
      .set("vocab_size", sized(8192, 64));
}

/// 62M parameters, with grouped queries and a head of its own.
inline Config llama_config() {
  return Config::from_string(R"({model_type: "llama", max_position_embeddings: 512})")
      .set("num_hidden_layers", sized(4, 2))
      .set("hidden_size", sized(1024, 32))
      .set("intermediate_size", sized(2816, 48))
      .set("num_attention_heads", sized(16, 2))
      .set("num_key_value_heads", sized(4, 1))
      .set("vocab_size", sized(8192, 64));
}

struct LanguageNet : Net {
  LanguageNet(const Config& config, PretrainedOptions options) {
    options.deferred = false;
    model = register_module("model", from_model_config(config, options));
    text = at::randint(model->vocab(), {sized(16, 2) + kBatchStarts, sized(512, 16) + 1},
                       at::detail::createCPUGenerator(1), at::kLong)
               .to(device());
  }

  at::Tensor loss(const Batch& batch) override {
    const at::Tensor rows = window_of(text, batch);
    return model->loss(rows.slice(1, 0, -1), rows.slice(1, 1));
  }

  std::shared_ptr<LanguageModel> model;
  at::Tensor text;
};

/// Each layer has a product on the current stream and a longer chain of them on a second one,
/// joined by events as LibTorch requires.
struct TwoStreamNet : Net {
  TwoStreamNet() {
    const auto add = [&](const char* name, int layer) {
      return register_parameter(c10::str(name, layer),
                                at::randn({width, width}) / std::sqrt(static_cast<double>(width)));
    };
    for (int i = 0; i < sized(4, 2); ++i) layers.push_back({add("near", i), add("far", i)});
  }

  at::Tensor loss(const Batch& batch) override {
    const c10::impl::VirtualGuardImpl streams(data.device().type());
    const c10::Stream first = streams.getStream(data.device());
    // The same for every net, as in a program that has one.
    static const c10::Stream second = streams.getStreamFromGlobalPool(data.device());
    at::Tensor x = window_of(data, batch);
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto& [near_weight, far_weight] = layers[i];
      hand_over(x, first, second);
      // Backward goes the other way, so each stream has the last gradient of some layers.
      const bool near_first = i % 2 == 0;
      at::Tensor near = near_first ? x.mm(near_weight) : at::Tensor();
      at::Tensor far = x;
      {
        const c10::StreamGuard guard(second);
        for (int link = 0; link < 3; ++link) far = far.mm(far_weight).tanh();
      }
      if (!near_first) near = x.mm(near_weight);
      hand_over(far, second, first);
      x = (near + far).tanh();
    }
    return (x - window_of(data, batch).sin()).square().sum(1).mean();
  }

  static void hand_over(const at::Tensor& tensor, const c10::Stream& from, const c10::Stream& to) {
    c10::Event done(from.device_type());
    done.record(from);
    done.block(to);
    tensor.record_stream(to);
  }

  static int64_t layer_width() { return sized(2048, 24); }

  int64_t width = layer_width();
  at::Tensor data = normal_data({sized(4096, 4), width});
  std::vector<std::array<at::Tensor, 2>> layers;
};

/// On a GPU, cuDNN runs it.
struct LstmNet : Net {
  LstmNet()
      : lstm(register_module("lstm",
                             torch::nn::LSTM(torch::nn::LSTMOptions(width, width).num_layers(2)))),
        head(register_module("head", torch::nn::Linear(width, width))) {}

  at::Tensor loss(const Batch& batch) override {
    if (batch.step == 2) lstm->flatten_parameters();
    const at::Tensor x = window_of(data, batch);
    return (head(std::get<0>(lstm(x))) - x).square().sum(2).mean();
  }

  int64_t width = sized(1024, 16);
  at::Tensor data = normal_data({sized(64, 3), sized(64, 2), width});
  torch::nn::LSTM lstm;
  torch::nn::Linear head;
};

}  // namespace tessera::testing
