#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/files/file.h"
#include "tests/host/scratch.h"

namespace tessera::files {
namespace {

class Permissions : public testing::Test, protected test::Scratch {
 protected:
  ~Permissions() override { umask(mask_); }

  std::filesystem::path with_mode(const std::string& name, mode_t mode) const {
    std::filesystem::path made = put(name, "text");
    chmod(made.c_str(), mode);
    return made;
  }
  static struct stat status_of(const std::filesystem::path& any) {
    struct stat status {};
    stat(any.c_str(), &status);
    return status;
  }
  static mode_t mode_of(const std::filesystem::path& any) {
    return status_of(any).st_mode & ALLPERMS;
  }
  mode_t derived_from(const Sources& sources) const {
    std::filesystem::remove(file);
    publish_text(file, "new", sources);
    return mode_of(file);
  }

  std::filesystem::path file = path() / "file";

 private:
  mode_t mask_ = umask(022);
};

TEST_F(Permissions, OfAReplacedFileHoldFromTheFirstByte) {
  for (const mode_t mode : {0600, 0640, 0664, 0444, 0750}) {
    OutputFile output(with_mode("file", mode));
    EXPECT_EQ(mode_of(path() / "file.partial"), mode);
    output.publish();
    EXPECT_EQ(mode_of(file), mode);
  }
}

TEST_F(Permissions, OfADerivedFileAreWithinTheUmaskAndThoseOfEachSource) {
  EXPECT_EQ(derived_from({}), 0644);
  EXPECT_EQ(derived_from({path() / "missing", ""}), 0644);
  EXPECT_EQ(derived_from({with_mode("a", 0600)}), 0600);
  EXPECT_EQ(derived_from({with_mode("a", 0400)}), 0600);
  EXPECT_EQ(derived_from({with_mode("a", 0777)}), 0644);
  EXPECT_EQ(derived_from({with_mode("a", 0644), with_mode("b", 0640)}), 0640);
  publish_text(with_mode("file", 0664), "new", {with_mode("a", 0600)});
  EXPECT_EQ(mode_of(file), 0600);
  umask(077);
  EXPECT_EQ(derived_from({with_mode("a", 0640)}), 0600);
}

TEST_F(Permissions, ThatAdmitOneGroupAdmitNoOther) {
  constexpr gid_t kTeam = 12345;
  const std::filesystem::path source = with_mode("a", 0640);
  if (chown(source.c_str(), getuid(), kTeam) != 0) GTEST_SKIP() << "needs root";
  EXPECT_EQ(derived_from({source}), 0640);
  EXPECT_EQ(status_of(file).st_gid, kTeam);
  publish_text(file, "newer");
  EXPECT_EQ(status_of(file).st_gid, kTeam);
  EXPECT_EQ(derived_from({source, with_mode("b", 0640)}), 0600);
}

}  // namespace
}  // namespace tessera::files
