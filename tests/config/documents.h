#pragma once

#include <string>

// The documents that are generated from the declarations of keys.
namespace tessera::config {

std::string reference_page();
std::string json_schema();

}  // namespace tessera::config
