#include <gmock/gmock.h>

#include <sstream>

#include "engine/monitor/csv.h"
#include "engine/monitor/monitors.h"
#include "engine/monitor/tensorboard.h"
#include "tessera/error.h"
#include "tests/host/scratch.h"

namespace tessera::monitor {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Monitoring : public testing::Test {
 protected:
  std::string read(const std::filesystem::path& name) const {
    std::ostringstream bytes;
    bytes << std::ifstream(folder / name).rdbuf();
    return bytes.str();
  }

  std::vector<std::string> contents() const {
    std::vector<std::string> texts;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().filename() != ".tessera-runs") texts.push_back(read(entry));
    }
    return texts;
  }

  test::Scratch scratch;
  std::filesystem::path folder = scratch.path() / "job";
};

void put(Monitor& monitor, const std::string& name, int64_t samples, double value = 1) {
  monitor.write(std::vector<Measurement>{{name, value, samples}});
}

void put_all(Monitor& monitor, const std::vector<int64_t>& samples, double value) {
  for (const int64_t each : samples) put(monitor, "x", each, value);
}

TEST_F(Monitoring, CsvHasDeepSpeedsNamesAndValuesThatRoundTrip) {
  CsvMonitor csv(folder, "a");
  put(csv, "Train/Samples/my loss", 8, 0.1 + 0.2);
  put(csv, "Train/Samples/my loss", 16, 1e-300);
  EXPECT_EQ(read("Train_Samples_my_loss.csv"), "step,my loss\n8,0.30000000000000004\n16,1e-300\n");
}

TEST_F(Monitoring, CsvKeepsAnyNameAsTextInAFileOfItsOwnInTheFolder) {
  CsvMonitor csv(folder, "a");
  const std::string long_name(300, 'x');
  const std::vector<std::string> names = {
      "../up", "/root", "=1+1",           "a,\"b\"",       "two\nlines", std::string("n\0l", 3),
      "a/b",   "a_b",   long_name + "/1", long_name + "/2"};
  for (const std::string& name : names) put(csv, name, 8);
  std::vector<std::string> expected;
  for (const char* heading :
       {"up", "root", "'=1+1", R"("a,""b""")", "two lines", "n l", "b", "a_b", "1", "2"}) {
    expected.push_back(std::string("step,").append(heading).append("\n8,1\n"));
  }
  EXPECT_THAT(contents(), testing::UnorderedElementsAreArray(expected));
}

TEST_F(Monitoring, CsvOfAnotherRunIsKeptButForATornLine) {
  scratch.put("job/x.csv", "step,x\r\n8,5\r\n16,5\r\n24,0.");
  CsvMonitor csv(folder, "a");
  put(csv, "x", 8);
  EXPECT_EQ(read("x.csv"), "step,x\r\n8,5\r\n16,5\r\n8,1\n");
}

TEST_F(Monitoring, CsvRowsPastACheckpointGoOnlyWhenTrainingGoesOnFromIt) {
  CsvMonitor first(folder, "a");
  for (const int64_t samples : {8, 16, 24}) {
    for (const char* name : {"x", "y"}) put(first, name, samples, 5);
  }
  CsvMonitor csv(folder, "b");
  csv.resume_from({8, "a", 1});
  put(csv, "y", 8);
  EXPECT_EQ(read("y.csv"), "step,y\n8,5\n16,5\n24,5\n8,1\n");
  put_all(csv, {16, 24}, 1);
  EXPECT_EQ(read("x.csv"), "step,x\n8,5\n16,1\n24,1\n");
  EXPECT_EQ(read("y.csv"), "step,y\n8,5\n8,1\n");
  csv.resume_from({16, "b", 1});
  put(csv, "x", 24, 2);
  EXPECT_EQ(read("x.csv"), "step,x\n8,5\n16,1\n24,2\n");
}

TEST_F(Monitoring, CsvRowsOfOtherRunsOutliveEachResumeWhereverTheyLie) {
  CsvMonitor first(folder, "a");
  CsvMonitor other(folder, "b");
  put_all(first, {8, 16}, 1);
  put_all(other, {64}, 2);
  put_all(first, {24}, 1);
  put_all(other, {128}, 2);
  using std::filesystem::perms;
  permissions(folder / "x.csv", perms::owner_read | perms::owner_write);
  for (const char* attempt : {"c", "d"}) {
    CsvMonitor resumed(folder, attempt);
    resumed.resume_from({8, "a", 1});
    put_all(resumed, {16}, 3);
    EXPECT_EQ(read("x.csv"), "step,x\n8,1\n64,2\n128,2\n16,3\n");
  }
  EXPECT_EQ(status(folder / "x.csv").permissions(), perms::owner_read | perms::owner_write);
  CsvMonitor resumed(folder, "e");
  resumed.resume_from({64, "b", 1});
  put_all(resumed, {128}, 4);
  EXPECT_EQ(read("x.csv"), "step,x\n8,1\n64,2\n16,3\n128,4\n");
}

TEST_F(Monitoring, CsvRowsOfARunThatBranchedOffAndSavedStay) {
  for (const char* branch : {"b", "c"}) {
    CsvMonitor csv(folder, branch);
    csv.resume_from({8, "a", 1});
    put_all(csv, {16}, 1);
    csv.note_save();
  }
  EXPECT_EQ(read("x.csv"), "step,x\n16,1\n16,1\n");
}

TEST_F(Monitoring, CsvRowsOfUnknownOriginStay) {
  scratch.put("job/x.csv", "step,x\n64,0\n");
  CsvMonitor first(folder, "a");
  for (const char* name : {"x", "y"}) put(first, name, 16);
  append_to(folder / "x.csv", "8,0\n32,0\n");
  scratch.put("job/y.csv", "step,y\n16,0\n");
  CsvMonitor resumed(folder, "b");
  resumed.resume_from({8, "a", 1});
  put(resumed, "x", 16, 2);
  EXPECT_EQ(read("x.csv"), "step,x\n64,0\n8,0\n32,0\n16,2\n");
  EXPECT_EQ(read("y.csv"), "step,y\n16,0\n");
}

TEST_F(Monitoring, TensorBoardHidesPointsOnlyIfNoneOfThemIsAnotherRuns) {
  const auto hides = [&](const std::string& writer, const Origin& origin) {
    TensorBoardMonitor board(folder, writer);
    board.resume_from(origin);
    put_all(board, {origin.samples + 100}, 1);
    board.note_save();
    const std::string start = "\x3a\x02\x08\x01";
    return read(files::entries_of(folder).back()).find(start) != std::string::npos;
  };
  TensorBoardMonitor first(folder, "a");
  put_all(first, {100, 200, 900}, 1);
  EXPECT_TRUE(hides("b", {100, "a", 1}));
  EXPECT_TRUE(hides("c", {200, "b", 1}));
  TensorBoardMonitor other(folder, "d");
  put_all(other, {350}, 1);
  EXPECT_FALSE(hides("e", {300, "c", 1}));
  EXPECT_TRUE(hides("f", {400, "e", 1}));
}

TEST_F(Monitoring, AFolderThatCannotBeWrittenIsRefusedWithItsKey) {
  const std::filesystem::path below_a_file = scratch.put("file", "") / "job";
  EXPECT_THAT(
      test::message_of<FileError>([&] { const TensorBoardMonitor board(below_a_file, "a"); }),
      AllOf(HasSubstr(below_a_file.string()), HasSubstr("tensorboard.output_path")));
}

TEST_F(Monitoring, AFullDiskLeavesWholeRecordsAndWarnsOnce) {
  std::vector<std::string> lines;
  config::MonitorSettings settings;
  settings.tensorboard_folder = folder;
  Monitors monitors(
      settings, {}, [&](LogLevel /*level*/, std::string_view line) { lines.emplace_back(line); },
      "a");
  const std::vector<Measurement> one = {{"x", 1, 8}};
  monitors.write(one);
  const std::string before = contents().at(0);
  {
    const test::FullDisk full(before.size() + 5);
    monitors.write(one);
    monitors.write(one);
  }
  EXPECT_THAT(contents(), ElementsAre(before));
  EXPECT_THAT(lines, ElementsAre(HasSubstr("tensorboard loses measurements")));
  monitors.write(one);
  EXPECT_GT(contents().at(0).size(), before.size());
}

TEST_F(Monitoring, OneFileThatCannotBeWrittenWarnsOnceThoughOthersCan) {
  scratch.put("job/x.csv/in_the_way", "");
  int warnings = 0;
  config::MonitorSettings settings;
  settings.csv_folder = folder;
  Monitors monitors(
      settings, {}, [&](LogLevel /*level*/, std::string_view /*line*/) { ++warnings; }, "a");
  for (const char* name : {"x", "y", "x", "y", "x"}) {
    monitors.write(std::vector<Measurement>{{name, 1, 8}});
  }
  EXPECT_EQ(warnings, 1);
}

TEST(Checksum, IsCrc32c) { EXPECT_EQ(checksum_of("123456789"), 0xE3069283); }

}  // namespace
}  // namespace tessera::monitor
