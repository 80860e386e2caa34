#include "integrations/data/token_file.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/models/files/support.h"
#include "tests/models/token_bytes.h"

namespace tessera::test {
namespace {

using data::TokenFile;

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
  std::vector<int64_t> inputs(3);
  std::vector<int64_t> targets(3);
  tokens.read(0, inputs, targets);
  EXPECT_THAT(inputs, ElementsAre(5, 6, 7));
  EXPECT_THAT(targets, ElementsAre(-100, 7, 69999));
  tokens.read(1, inputs, targets);
  EXPECT_THAT(inputs, ElementsAre(69999, 9, 0));
  EXPECT_THAT(targets, ElementsAre(-100, 1, -100));
  EXPECT_THAT(message_of<UsageError>([&] { tokens.read(2, inputs, targets); }),
              HasSubstr("has 2 sequences"));
  EXPECT_THAT(message_of<UsageError>([&] { tokens.sequences(0); }), HasSubstr("at least 1"));
}

TEST_F(TokenFiles, MakeEveryTokenButTheFirstATargetOnce) {
  for (uint32_t size = 0; size < 10; ++size) {
    std::vector<uint32_t> entries(size);
    std::iota(entries.begin(), entries.end(), 0);
    const TokenFile tokens(file(token_bytes(10, entries)));
    for (int64_t length = 1; length < 12; ++length) {
      std::vector<int64_t> inputs(length);
      std::vector<int64_t> targets(length);
      std::vector<uint32_t> seen(size > 0 ? 1 : 0);
      for (size_t i = 0; i < tokens.sequences(length); ++i) {
        tokens.read(i, inputs, targets);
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
  EXPECT_THAT(message_of<FileError>([&] { tokens.read(90, inputs, targets); }),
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
  EXPECT_THAT(refusal(std::string(whole).replace(8, 1, "\2")), HasSubstr("version 2"));
  EXPECT_THAT(refusal(token_bytes(0, {})), HasSubstr("vocabulary"));
  std::vector<int64_t> inputs(2);
  std::vector<int64_t> targets(2);
  EXPECT_THAT(message_of<FileError>([&] { TokenFile(file(whole)).read(0, inputs, targets); }),
              HasSubstr("token 10 at position 2"));
}

}  // namespace
}  // namespace tessera::test
