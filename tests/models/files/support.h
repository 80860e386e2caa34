#pragma once

#include <gmock/gmock.h>

#include "tessera/error.h"
#include "tests/host/scratch.h"

namespace tessera::test {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

}  // namespace tessera::test
