// The fuzz targets without a fuzzer, so that every build keeps them working.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "engine/files/file.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

std::string mutated(std::string text, std::mt19937& random) {
  constexpr std::array kWords = {
      "0",  "-",    "4",    "\"",    ",",    "[",       "}",          "\r",
      "e9", "null", "\x1b", "1e308", "\xff", "\\ud800", "4294967296", "9223372036854775807"};
  const size_t at = random() % text.size();
  const size_t other = random() % text.size();
  const size_t length = random() % 3;
  switch (random() % 3) {
    case 0:
      return text.replace(at, length, 1, static_cast<char>(other));
    case 1:
      return text.insert(at, text.substr(other, 20 * length));
    default:
      return text.replace(at, length, kWords[other % kWords.size()]);
  }
}

void exercise(const char* name, bool (*target)(std::string_view)) {
  constexpr int kRounds = 200;
  std::mt19937 random(1);
  std::array<int, 2> verdicts = {};
  for (const auto& path : files::entries_of(std::filesystem::path(TESSERA_SEEDS) / name)) {
    const files::InputFile file(path);
    const std::string seed = file.read_text(0, file.size());
    EXPECT_EQ(target(seed), !path.filename().string().starts_with("refused")) << path;
    for (int round = 0; round < kRounds; ++round) {
      std::string input = mutated(seed, random);
      if (round % 2 == 1) input = mutated(input, random);
      ASSERT_NO_THROW(++verdicts[target(input)]) << testing::PrintToString(input);
    }
  }
  EXPECT_GE(std::min(verdicts[0], verdicts[1]), 10) << "the inputs are too one-sided";
}

TEST(MutatedSeeds, OfAConfigBreakNoPromise) { exercise("config", config_target); }
TEST(MutatedSeeds, OfSafetensorsBreakNoPromise) { exercise("safetensors", safetensors_target); }
TEST(MutatedSeeds, OfAManifestBreakNoPromise) { exercise("manifest", manifest_target); }
TEST(MutatedSeeds, OfTokensBreakNoPromise) { exercise("tokens", tokens_target); }
TEST(MutatedSeeds, OfAModelBreakNoPromise) { exercise("model", model_target); }
TEST(MutatedSeeds, OfAnExportBreakNoPromise) { exercise("exported", exported_target); }

}  // namespace
}  // namespace tessera::fuzz
