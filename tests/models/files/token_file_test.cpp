
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "integrations/data/packing.h"
#include "tests/models/files/support.h"
#include "tests/models/token_bytes.h"

namespace tessera::test {
namespace {

using data::TokenFile;

using data::Packing;

struct Row {
  Row(const Packing& packing, size_t index, int64_t length)
      : inputs(length), targets(length), positions(length) {
    packing.read(index, inputs, targets, positions);
  }
  std::vector<int64_t> inputs, targets, positions;
};

struct TokenFiles : ::testing::Test {
  std::filesystem::path file(const std::string& bytes) {
    return scratch.put(std::to_string(++count), bytes);
  }

  Scratch scratch;
  int count = 0;
};

TEST_F(TokenFiles, MaskPromptsAndPadTheLastSequence) {
  const TokenFile tokens(
      file(token_bytes(70000, {5 | kMasked, 6 | kMasked, 7, 69999, 9 | kMasked, 1})));
  EXPECT_EQ(tokens.size(), 6);
  EXPECT_EQ(tokens.vocab(), 70000);
  const Packing packing(tokens, 3, Packing::Rows::packed);
  EXPECT_THAT(Row(packing, 0, 3).inputs, ElementsAre(5, 6, 7));
  EXPECT_THAT(Row(packing, 0, 3).targets, ElementsAre(-100, 7, 69999));
  EXPECT_THAT(Row(packing, 1, 3).inputs, ElementsAre(69999, 9, 0));
  EXPECT_THAT(Row(packing, 1, 3).targets, ElementsAre(-100, 1, -100));
  EXPECT_THAT(Row(packing, 1, 3).positions, ElementsAre(0, 1, 2));
  EXPECT_THAT(message_of<UsageError>([&] { return Row(packing, 2, 3); }),
              HasSubstr("has 2 sequences"));
  EXPECT_THAT(message_of<UsageError>([&] { return Packing(tokens, 0, {}); }),
              HasSubstr("at least 1"));
}

TEST_F(TokenFiles, KeepRecordsWholeAndCountThoseThatAreTooLong) {
  std::vector<uint32_t> entries(32);
  std::iota(entries.begin(), entries.end(), 0);
  for (int i = 13; i < 20; ++i) entries[i] |= kMasked;
  const TokenFile tokens(file(token_bytes(32, entries, {{3, 10, 13, 21, 22, 32 | kRunsOn}})));
  const Packing packed(tokens, 5, Packing::Rows::packed);
  ASSERT_EQ(packed.sequences(), 4);
  EXPECT_THAT(Row(packed, 0, 5).inputs, ElementsAre(22, 23, 24, 25, 26));
  EXPECT_THAT(Row(packed, 1, 5).inputs, ElementsAre(0, 1, 10, 11, 0));
  EXPECT_THAT(Row(packed, 1, 5).targets, ElementsAre(1, 2, 11, 12, -100));
  EXPECT_THAT(Row(packed, 1, 5).positions, ElementsAre(0, 1, 0, 1, 2));
  EXPECT_THAT(Row(packed, 2, 5).targets, ElementsAre(4, 5, 6, 7, 8));
  EXPECT_THAT(Row(packed, 3, 5).targets, ElementsAre(28, 29, 30, 31, -100));
  EXPECT_DOUBLE_EQ(packed.padding(), 0.1);
  EXPECT_THAT(packed.long_records(),
              ::testing::ContainsRegex(
                  "2 of the 5 records .* 1 lose their end, and 1 are left out.* needs 7"));
  const Packing alone(tokens, 5, Packing::Rows::one_record);
  EXPECT_EQ(alone.sequences(), 5);
  EXPECT_THAT(Row(alone, 1, 5).targets, ElementsAre(1, 2, -100, -100, -100));
  EXPECT_EQ(Packing(tokens, 7, Packing::Rows::packed).long_records(), "");
}

TEST_F(TokenFiles, OfMixedLengthsPackWithLittlePadding) {
  std::mt19937 random(0);
  std::vector<uint64_t> ends(1000);
  uint64_t size = 0;
  for (uint64_t& end : ends) end = size += 41 + (random() % 80);
  const TokenFile tokens(file(token_bytes(1, std::vector<uint32_t>(size), ends)));
  EXPECT_LT(Packing(tokens, 1024, Packing::Rows::packed).padding(), 0.02);
}

TEST_F(TokenFiles, MakeEveryTokenButTheFirstATargetOnce) {
  for (uint32_t size = 0; size < 10; ++size) {
    std::vector<uint32_t> entries(size);
    std::iota(entries.begin(), entries.end(), 0);
    const TokenFile tokens(file(token_bytes(10, entries)));
    for (int64_t length = 1; length < 12; ++length) {
      const Packing packing(tokens, length, Packing::Rows::packed);
      std::vector<uint32_t> seen(size > 0 ? 1 : 0);
      for (size_t i = 0; i < packing.sequences(); ++i) {
        const std::vector<int64_t> targets = Row(packing, i, length).targets;
        EXPECT_GE(targets[0], 0);
        std::ranges::copy_if(targets, std::back_inserter(seen), [](int64_t t) { return t >= 0; });
      }
      EXPECT_EQ(seen, entries);
    }
  }
}

TEST_F(TokenFiles, SuitAModelThatPadsTheirVocabulary) {
  const TokenFile tokens(file(token_bytes(10, {1, 2})));
  for (const int64_t vocab : {10, 1034}) EXPECT_NO_THROW(tokens.require_vocab(vocab));
  for (const int64_t vocab : {9, 1035}) {
    EXPECT_THAT(message_of<FileError>([&] { tokens.require_vocab(vocab); }),
                HasSubstr("own tokenizer"));
  }
}

TEST_F(TokenFiles, ThatAreCutShortWhileInUseGiveAnError) {
  const std::filesystem::path path = file(token_bytes(10, std::vector<uint32_t>(100'000, 7U)));
  const TokenFile tokens(path);
  resize_file(path, 100);
  std::vector<int64_t> inputs(1000);
  std::vector<int64_t> targets(1000);
  EXPECT_THAT(message_of<FileError>([&] {
                tokens.read({90'000, 1000}, inputs, targets);
              }),
              HasSubstr("cut short while in use"));
}

TEST_F(TokenFiles, AreToldFromOtherFiles) {
  EXPECT_TRUE(data::is_token_file(file(token_bytes(10, {1, 2}))));
  for (const auto& other :
       {file("TOKENS and more"), file(""), scratch.path(), scratch.path() / "x"}) {
    EXPECT_FALSE(data::is_token_file(other));
  }
  EXPECT_THAT(message_of<UsageError>([&] { TokenFile{file("Some text")}; }),
              HasSubstr("make_tokens.py"));
}

TEST_F(TokenFiles, ThatAreDamagedAreRefused) {
  const std::string whole = token_bytes(10, {1, 2, 10});
  const auto refusal = [&](const std::string& bytes) {
    return message_of<FileError>([&] { TokenFile{file(bytes)}; });
  };
  EXPECT_THAT(refusal(whole.substr(0, whole.size() - 4)), HasSubstr("promises 3 tokens"));
  EXPECT_THAT(refusal(whole + "x"), HasSubstr("promises 3 tokens"));
  EXPECT_THAT(refusal(whole.substr(0, 12)), HasSubstr("truncated"));
  EXPECT_THAT(refusal(std::string(whole).replace(8, 1, "\3")), HasSubstr("version 3"));
  for (const std::vector<uint64_t>& ends : {std::vector<uint64_t>{}, {2}, {2, 2, 3}, {4, 3}}) {
    EXPECT_THAT(refusal(token_bytes(10, {1, 2, 3}, ends)), HasSubstr("do not cover"));
  }
  EXPECT_THAT(refusal(token_bytes(0, {})), HasSubstr("vocabulary"));
  std::vector<int64_t> inputs(2);
  std::vector<int64_t> targets(2);
  EXPECT_THAT(message_of<FileError>([&] {
                TokenFile(file(whole)).read({0, 2}, inputs, targets);
              }),
              HasSubstr("token 10 at position 2"));
}

}  // namespace
}  // namespace tessera::test
