// From bytes to a tree: syntax, encodings and limits.
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "engine/config/hjson.h"
#include "tests/config/support.h"
#include "tests/files/raw_file.h"

namespace tessera::config {
namespace {

using namespace std::string_literals;
using Json = nlohmann::json;
using test::utf16_bytes;

Json read_back(std::string_view text) { return Json::parse(Config::from_string(text).to_json()); }

std::string syntax_error(std::string_view text) {
  return error_of([&] { Config::from_string(text); });
}

TEST(Syntax, ReadsHjsonAsThePlainJsonItStandsFor) {
  const Case cases[] = {
      {"", "{}"},
      {"# only a comment", "{}"},
      {"// a\n{ /* b\n */ \"a\": 1, # c\n \"b\": 2// d\n} // e", R"({"a": 1, "b": 2})"},
      {R"({"a": [1, 2,], "b": {"c": 3,},})", R"({"a": [1, 2], "b": {"c": 3}})"},
      {"{\"a\": 1\n\"b\": [1\n2]\n\"c\": \"x\"\n}", R"({"a": 1, "b": [1, 2], "c": "x"})"},
      {"a: 1\nb: {c: true}", R"({"a": 1, "b": {"c": true}})"},
      {R"({'a': 'say "x"', "b": 'it\'s'})", R"({"a": "say \"x\"", "b": "it's"})"},
      {"a: /mnt/x, y # z  \nb: 3 apples", R"({"a": "/mnt/x, y # z", "b": "3 apples"})"},
      {"a:\n  '''\n  one\n   two\n  '''\nb: '''x'''", R"({"a": "one\n two", "b": "x"})"},
      {"{'a': True, 'b': False, 'c': None}", R"({"a": true, "b": false, "c": null})"},
      {"a: 5e8, b: -1.5E-3, c: .5, d: +2", R"({"a": 5e8, "b": -0.0015, "c": 0.5, "d": 2})"},
      {"a: NaN\nb: 007\nc: 1/2\nd: 1e999", R"({"a": "NaN", "b": "007", "c": "1/2", "d": "1e999"})"},
      {R"({"a": "// # /* */", "b": "\\\/\b\f\n\r\t\u00e9\ud83d\ude00\u0000"})",
       R"({"a": "// # /* */", "b": "\\/\b\f\n\r\té😀\u0000"})"},
      {"{\u00A0\"a\":\u00A01\u00A0}", R"({"a": 1})"},
  };
  for (const auto& [text, json] : cases) EXPECT_EQ(read_back(text), Json::parse(json)) << text;
}

TEST(Syntax, AnErrorNamesLinePathAndCause) {
  const Case cases[] = {
      {"{\na: {\nb: 1\n", "line 2: a: this { is never closed with }"},
      {"a: [1,\n2", "line 1: a: this [ is never closed with ]"},
      {"a: {\nb: \"x\n}", "line 2: a.b: this string is not closed"},
      {"a: '''x", "line 1: a: this string is never closed"},
      {"a: 1\n/* x", "line 2: this comment is never closed"},
      {"{\n\"a\" 1}", "line 2: expected a colon after the key \"a\""},
      {"{a: ,}", "line 1: a: expected a value"},
      {"{a: 1,,}", "line 1: expected a key"},
      {"{a: 1}\n{b: 2}", "line 2: unexpected \"{b: 2}\" after the end"},
      {"[1]", "this is a list"},
      {R"(a: "C:\data")", "write a backslash as \\\\"},
      {R"(a: "C:\users")", "write a backslash as \\\\"},
      {R"(a: "\ud83d")", "half of a surrogate pair"},
      {"{\u201Ca\u201D: 1}", "curly quotation mark"},
      {"{type: Adam, lr: 1}", "type: a string without quotes runs to the end of its line"},
  };
  for (const auto& [text, cause] : cases) EXPECT_THAT(syntax_error(text), HasSubstr(cause));
}

TEST(Syntax, ReportsEveryDuplicateKeyAtAnyDepth) {
  EXPECT_EQ(syntax_error("a: 1\nb: [{c: 1\nc: 2}]\na: 1"),
            "line 3: b.0.c: is already given on line 2; keep one\n"
            "line 4: a: is already given on line 1; keep one");
}

TEST(Syntax, StopsListingDuplicateKeysAfterAHundred) {
  std::string text;
  for (int line = 0; line < 10'000; ++line) text += "a: 1\n";
  const std::string error = syntax_error(text);
  EXPECT_EQ(std::ranges::count(error, '\n'), 100);
  EXPECT_THAT(error, HasSubstr("line 101: a: keys are repeated too often"));
}

TEST(Encoding, AMarkChangesNothing) {
  EXPECT_EQ(read_back("\xEF\xBB\xBF{\"a\": \"é😀\"}"), (Json{{"a", "é😀"}}));
}

TEST(Encoding, EveryLineEndCountsOneLine) {
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    EXPECT_EQ(read_back(join({"# c", "a: x", "b: 1"}, end)), (Json{{"a", "x"}, {"b", 1}}));
    EXPECT_THAT(syntax_error(join({"", "", "a:"}, end)), StartsWith("line 3: "));
  }
}

TEST(Encoding, OtherThanUtf8IsRefusedWithItsPlaceAndTheRemedy) {
  for (const std::string bad : {"caf\xE9", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THAT(syntax_error("a: 1\r\n# " + bad), HasSubstr("is not UTF-8 text: line 2 has"));
  }
  for (const std::string& bad : {utf16_bytes(u"\uFEFFa: 1"), utf16_bytes(u"a: 1"), "a: 1\0"s}) {
    EXPECT_THAT(syntax_error(bad), HasSubstr("may be UTF-16"));
    EXPECT_THAT(syntax_error(bad), HasSubstr("save it as plain text in UTF-8"));
  }
  EXPECT_THAT(error_of([] { Config().assign("a=[\"\xE9\"]"); }), HasSubstr("not UTF-8"));
}

TEST(Encoding, EveryFormOfAConfigResolvesAsTheCleanOne) {
  const auto resolved_json = [](const std::string& text) {
    return resolve(Config::from_string(text), {}).config.to_json();
  };
  const std::string clean = resolved_json(R"({"train_batch_size": 8, "bf16": {"enabled": true},
      "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.5, 0.75]}}})");
  const std::string typed =
      "{\"train_batch_size\": \"8\",\r\n\"bf16\": {\"enabled\": \"True\"},\r\n\"optimizer\": "
      R"({"type": "Adam", "params": {"lr": "0.001", "betas": ["0.5", "0.75"]}}})";
  EXPECT_EQ(resolved_json("\xEF\xBB\xBF" + typed), clean);
  // The last word of a line in a script that was saved on Windows.
  EXPECT_EQ(Config().assign("a=1\r").get<int>("a"), 1);
}

TEST(Limits, OfNestingHoldWithoutBracesAndForWhatIsSet) {
  const auto lists = [](size_t count) { return std::string(count, '[') + std::string(count, ']'); };
  EXPECT_TRUE(Config::from_string("a:" + lists(31)).contains("a"));
  EXPECT_THAT(syntax_error("a:" + lists(32)), HasSubstr("at most 32 levels"));
  EXPECT_TRUE(Config().assign("a.b=" + lists(30)).contains("a"));
  EXPECT_THAT(error_of([&] { Config().assign("a.b=" + lists(31)); }), HasSubstr("at most 32"));
}

TEST(Limits, OfSizeDoNotHoldForWhatCodeHasBuiltAndSaved) {
  const std::string saved = Config()
                                .set("losses", std::vector(30'000, 0.5))
                                .set("note", std::string(2 << 20, 'x'))
                                .to_json();
  EXPECT_EQ(to_json(parse_saved(saved)), saved);
}

TEST(Limits, HoldExactlyAsStated) {
  const auto sized = [](size_t bytes) { return "a: 1" + std::string(bytes - 4, ' '); };
  EXPECT_EQ(Config::from_string(sized(1 << 20)).get<int>("a"), 1);
  EXPECT_THAT(syntax_error(sized((1 << 20) + 1)), HasSubstr("at most 1 MiB"));

  const auto nested = [](size_t levels) {
    return "{a:" + std::string(levels - 1, '[') + std::string(levels - 1, ']') + '}';
  };
  EXPECT_TRUE(Config::from_string(nested(32)).contains("a"));
  EXPECT_THAT(syntax_error(nested(33)), HasSubstr("at most 32 levels"));
  EXPECT_THAT(syntax_error(nested(400'000)), HasSubstr("at most 32 levels"));

  const auto values = [](size_t count) { return Json{{"a", std::vector<int>(count - 2)}}.dump(); };
  EXPECT_TRUE(Config::from_string(values(20'000)).contains("a"));
  EXPECT_THAT(syntax_error(values(20'001)), HasSubstr("at most 20000 values"));
}

TEST(Files, AFailureNamesTheFile) {
  const test::Scratch scratch;
  const auto failure = [](const std::string& path) {
    return error_of([&] { Config::from_file(path); });
  };
  const std::string folder = scratch.path();
  EXPECT_EQ(failure(folder + "/x"),
            folder + "/x: cannot read the config: No such file or directory");
  EXPECT_EQ(failure(folder), folder + ": cannot read the config: Is a directory");
  EXPECT_THAT(failure(scratch.put("x", "\na:")), StartsWith(folder + "/x:2: a: "));
  EXPECT_THAT(failure("/dev/zero"), HasSubstr("at most 1 MiB"));
}

TEST(Files, APipeIsReadOnceAndNeverTakenForAnEmptyConfig) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  ASSERT_EQ(write(ends[1], "a: 1", 4), 4);
  close(ends[1]);
  const std::string path = "/dev/fd/" + std::to_string(ends[0]);
  EXPECT_EQ(Config::from_file(path).get<int>("a"), 1);
  EXPECT_THAT(error_of([&] { Config::from_file(path); }), HasSubstr("is a pipe that is empty"));
  close(ends[0]);

  const test::Scratch scratch;
  ASSERT_EQ(mkfifo((scratch.path() / "x").c_str(), 0600), 0);
  const std::jthread writer([&] { std::ofstream(scratch.path() / "x") << "steps_per_print: 7"; });
  EXPECT_EQ(Config::from_file(scratch.path() / "x").get<int>("steps_per_print"), 7);
}

TEST(Files, AFileAStringAndAJsonObjectAgree) {
  const Json json = {{"train_batch_size", 8}, {"optimizer", {{"params", {{"lr", 0.1 + 0.2}}}}}};
  const test::Scratch scratch;
  EXPECT_EQ(Json::parse(Config::from_json(json).to_json()), json);
  EXPECT_EQ(Json::parse(Config::from_file(scratch.put("x", json.dump(4))).to_json()), json);
}

}  // namespace
}  // namespace tessera::config
