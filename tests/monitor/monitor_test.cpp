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
    for (const auto& entry : std::filesystem::directory_iterator(folder))
      texts.push_back(read(entry));
    return texts;
  }

  test::Scratch scratch;
  std::filesystem::path folder = scratch.path() / "job";
};

void put(Monitor& monitor, const std::string& name, int64_t samples, double value = 1) {
  monitor.write(std::vector<Measurement>{{name, value, samples}});
}

TEST_F(Monitoring, CsvHasDeepSpeedsNamesAndValuesThatRoundTrip) {
  CsvMonitor csv(folder);
  put(csv, "Train/Samples/my loss", 8, 0.1 + 0.2);
  put(csv, "Train/Samples/my loss", 16, 1e-300);
  EXPECT_EQ(read("Train_Samples_my_loss.csv"), "step,my loss\n8,0.30000000000000004\n16,1e-300\n");
}

TEST_F(Monitoring, CsvKeepsAnyNameAsTextInAFileOfItsOwnInTheFolder) {
  CsvMonitor csv(folder);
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
  CsvMonitor csv(folder);
  put(csv, "x", 8);
  EXPECT_EQ(read("x.csv"), "step,x\r\n8,5\r\n16,5\r\n8,1\n");
}

TEST_F(Monitoring, CsvRowsPastACheckpointGoOnlyWhenTrainingGoesOnFromIt) {
  for (const char* name : {"job/trained.csv", "job/evaluated.csv"})
    scratch.put(name, "step,x\n8,5\n16,5\n24,5\n");
  CsvMonitor csv(folder);
  csv.resume_at(8);
  put(csv, "evaluated", 8);
  put(csv, "trained", 16);
  put(csv, "trained", 24);
  EXPECT_EQ(read("evaluated.csv"), "step,x\n8,5\n16,5\n24,5\n8,1\n");
  EXPECT_EQ(read("trained.csv"), "step,x\n8,5\n16,1\n24,1\n");
  put(csv, "evaluated", 16);
  EXPECT_EQ(read("evaluated.csv"), "step,x\n8,5\n8,1\n16,1\n");
}

TEST_F(Monitoring, AFolderThatCannotBeWrittenIsRefusedWithItsKey) {
  const std::filesystem::path below_a_file = scratch.put("file", "") / "job";
  EXPECT_THAT(test::message_of<FileError>([&] { const TensorBoardMonitor board(below_a_file); }),
              AllOf(HasSubstr(below_a_file.string()), HasSubstr("tensorboard.output_path")));
}

TEST_F(Monitoring, AFullDiskLeavesWholeRecordsAndWarnsOnce) {
  std::vector<std::string> lines;
  config::MonitorSettings settings;
  settings.tensorboard_folder = folder;
  Monitors monitors(settings, {},
                    [&](LogLevel /*level*/, std::string_view line) { lines.emplace_back(line); });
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
  Monitors monitors(settings, {},
                    [&](LogLevel /*level*/, std::string_view /*line*/) { ++warnings; });
  for (const char* name : {"x", "y", "x", "y", "x"}) {
    monitors.write(std::vector<Measurement>{{name, 1, 8}});
  }
  EXPECT_EQ(warnings, 1);
}

TEST(Checksum, IsCrc32c) { EXPECT_EQ(checksum_of("123456789"), 0xE3069283); }

}  // namespace
}  // namespace tessera::monitor
