#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <string>

#include "tessera/error.h"
#include "tests/host/scratch.h"

namespace tessera::test {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <class Thrown = UsageError>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Thrown& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace tessera::test
