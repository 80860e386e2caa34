#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

namespace tessera::command_test {

using Words = std::vector<std::string>;

struct Outcome {
  int status = -1;  ///< As a shell reports it.
  std::string out;
  std::string err;
};
std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);

/// Matches an outcome with that status and `message` exactly once on standard error.
::testing::Matcher<Outcome> ends_with(int status, const std::string& message);

/// Polls `condition` until it holds, and gives up after two minutes.
bool eventually(const std::function<bool()>& condition);
bool is_running(pid_t pid);

/// Runs the `tessera` command as a user does, in a folder of the test's own.
class CommandTest : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// `variables` has one "NAME=value" per addition to the environment.
  pid_t start(const Words& arguments, const Words& variables = {});
  Outcome finish();
  Outcome run(const Words& arguments, const Words& variables = {});

  void write(const std::string& name, const std::string& bytes) const;
  std::string read(const std::string& name) const;
  std::filesystem::path path(const std::string& name) const { return folder_ / name; }

 private:
  std::filesystem::path folder_;
  pid_t pid_ = 0;
};

}  // namespace tessera::command_test
