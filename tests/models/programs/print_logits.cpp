// print_logits FOLDER TOKEN...: writes the model's fp32 logits to standard output.

#include <ATen/ops/tensor.h>
#include <tessera/language_model.h>

#include <cstdio>

int main(int argc, char** argv) {
  const auto model = tessera::from_pretrained(argv[1], {.dropout = false, .deferred = false});
  std::vector<int64_t> tokens;
  for (int i = 2; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));
  const at::Tensor logits = model->forward(at::tensor(tokens).unsqueeze(0)).contiguous();
  return std::fwrite(logits.data_ptr(), logits.nbytes(), 1, stdout) == 1 ? 0 : 1;
}
