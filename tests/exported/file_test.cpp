#include <fstream>
#include <random>

#include "engine/files/file.h"
#include "tests/exported/support.h"

namespace tessera::testing {
namespace {

std::string bytes_in(const char* name) {
  const files::InputFile file(exported_file(name));
  return file.read_text(0, file.size());
}

std::shared_ptr<ExportedModel> load_bytes(const std::string& bytes) {
  const TemporaryFolder folder;
  std::ofstream(folder.path() / "model.pt2", std::ios::binary) << bytes;
  return load_exported(folder.path() / "model.pt2");
}

/// `with` is as long as `text`, so that the archive stays in order.
std::string refusal_with(const std::string& text, const std::string& with) {
  std::string bytes = bytes_in("language.pt2");
  bytes.replace(bytes.find(text), text.size(), with);
  return refusal<FileError>([&] { load_bytes(bytes); });
}

std::string refusal_of(const char* name, const ExportedOptions& options = {}) {
  return refusal<FileError>([&] { load_small(name, options); });
}

TEST(LoadExported, SaysWhatIsWrongWithAFile) {
  EXPECT_THAT(refusal_of("missing.pt2"), HasSubstr("missing.pt2"));
  EXPECT_THAT(refusal_of("fp64.run"), HasSubstr("is no zip archive"));
  EXPECT_THAT(refusal_of("pickled.pt"), HasSubstr("comes from torch.save"));
  EXPECT_THAT(refusal_of("decomposed.pt2"), HasSubstr("without run_decompositions"));
  EXPECT_THAT(refusal_of("meta.pt2"), HasSubstr("on the meta device"));
  EXPECT_THAT(refusal_of("foreign.pt2"),
              AllOf(HasSubstr("elsewhere.twice"), HasSubstr("has not registered")));
  EXPECT_THAT(refusal<FileError>([] { load_bytes(bytes_in("language.pt2").substr(0, 9000)); }),
              HasSubstr("cut short"));
  EXPECT_THAT(refusal_with("\"major\": 8", "\"major\": 9"), HasSubstr("version 9 of PyTorch's"));
  EXPECT_THAT(refusal_with("\"use_pickle\": false", "\"use_pickle\":  true"),
              HasSubstr("as a pickle"));
  EXPECT_THAT(refusal_with("{\"as_int\": 256}", "{\"as_int\": 999}"), HasSubstr("lacks values"));
}

TEST(LoadExported, SaysWhatIsWrongWithItsOptions) {
  EXPECT_THAT(refusal_of("language.pt2", {.recompute = {"block.*"}}),
              AllOf(HasSubstr("fits no module"), HasSubstr("blocks.0")));
  EXPECT_THAT(refusal_of("scripted.pt", {.recompute = {"lstm"}}), HasSubstr("needs a .pt2 file"));
  EXPECT_THAT(refusal_of("language.pt2", {.evaluation = exported_file("frozen_mode.pt2")}),
              HasSubstr("export the same model twice"));
}

// The fuzzer has the JSON alone. This takes damage through the archive and the operators too.
TEST(LoadExported, TakesADamagedFileOrRefusesIt) {
  constexpr int kRounds = 300;
  std::mt19937 random(rank());
  int refused = 0;
  for (const char* name : {"nested.pt2", "branching.pt2"}) {
    const std::string whole = bytes_in(name);
    for (int round = 0; round < kRounds; ++round) {
      std::string bytes = whole;
      size_t place = random() % bytes.size();
      if (round % 2 == 0) place = std::min(bytes.find_first_of("0123456789", place), place + 999);
      bytes[place % bytes.size()] =
          static_cast<char>(round % 2 == 0 ? '0' + (random() % 10) : random());
      try {
        load_bytes(bytes);
      } catch (const FileError&) {
        ++refused;
      }
    }
  }
  EXPECT_THAT(refused, AllOf(::testing::Gt(kRounds / 4), ::testing::Lt(2 * kRounds)));
}

}  // namespace
}  // namespace tessera::testing
