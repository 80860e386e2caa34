#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera::fuzz {

/// Throws `std::logic_error` unless it holds.
void promise(bool holds, const char* what);

/// False if `work` throws a `Refusal`, whose message must be fit to print.
template <class Refusal, class Work>
bool passes(const Work& work) {
  try {
    work();
    return true;
  } catch (const Refusal& refusal) {
    const std::string_view message = refusal.what();
    promise(files::is_utf8(message) && message.find('\x1b') == std::string_view::npos,
            "a message is printable");
    return false;
  }
}

std::vector<std::string_view> split(std::string_view text, std::string_view separator = "\n--\n");

/// Writes a file, and the folders above it, in a folder that lasts as long as the process.
std::filesystem::path put(const std::string& name, std::string_view content);

}  // namespace tessera::fuzz
