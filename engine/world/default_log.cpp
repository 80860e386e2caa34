#include "engine/world/default_log.h"

#include <c10/util/StringUtil.h>

#include <array>
#include <iostream>

namespace tessera {

LogSink standard_error_of(int rank) {
  return [rank](LogLevel level, std::string_view line) {
    constexpr std::array<const char*, 3> kLabels = {"", "notice: ", "warning: "};
    if (rank != 0) return;
    std::cerr << c10::str("tessera: ", kLabels.at(static_cast<size_t>(level)), line, "\n");
  };
}

}  // namespace tessera
