#include <iostream>

#include "tests/cuda_mock/suite/cases.h"

/// Exits with 2 for a `UsageError`, 3 for a `PeerError`, and 1 for any other exception.
int main(int argc, char** argv) try {
  tessera::testing::Case::all().at(argc > 1 ? argv[1] : "")(argc > 2 ? argv[2] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  if (dynamic_cast<const tessera::UsageError*>(&error) != nullptr) return 2;
  return dynamic_cast<const tessera::PeerError*>(&error) != nullptr ? 3 : 1;
}
