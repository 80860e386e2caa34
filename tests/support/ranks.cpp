#include "tests/support/ranks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "engine/files/file.h"

namespace tessera::testing {
namespace {

int number_from_environment(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

// Counted by test, so that ranks agree again after one of them has left a test early.
std::string next_shared_name() {
  static std::map<std::string, int> calls;
  const auto* test = ::testing::UnitTest::GetInstance()->current_test_info();
  std::string name =
      test != nullptr ? std::string(test->test_suite_name()) + "." + test->name() : "launch";
  std::replace(name.begin(), name.end(), '/', '-');
  return name + "-" + std::to_string(calls[name]++);
}

}  // namespace

int rank() { return number_from_environment("RANK", 0); }
int world_size() { return number_from_environment("WORLD_SIZE", 1); }

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "tessera-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot create " + name);
  }
  path_ = name;
}

TemporaryFolder::TemporaryFolder(std::filesystem::path borrowed)
    : path_(std::move(borrowed)), owned_(false) {
  std::filesystem::create_directories(path_);
}

TemporaryFolder::~TemporaryFolder() {
  if (owned_) files::remove_tree(path_);
}

TemporaryFolder TemporaryFolder::shared() {
  if (const char* root = std::getenv(kSharedRootVariable)) {
    return TemporaryFolder(std::filesystem::path(root) / next_shared_name());
  }
  if (world_size() == 1) return {};
  throw std::runtime_error(std::string("the ranks have no folder to share: start the test with ") +
                           "--ranks, or set " + kSharedRootVariable + " to an empty folder");
}

}  // namespace tessera::testing
