#include <algorithm>
#include <iomanip>
#include <sstream>

#include "tessera/engine.h"

namespace tessera {

std::ostream& operator<<(std::ostream& out, const std::vector<ParameterInfo>& table) {
  size_t width = 0;
  for (const ParameterInfo& row : table) width = std::max(width, row.name.size());
  std::ostringstream text;
  const auto line = [&](const std::string& name, const auto&... cells) {
    constexpr int kCellWidth = 12;
    text << std::left << std::setw(static_cast<int>(std::max<size_t>(width, kCellWidth))) << name;
    ((text << std::right << std::setw(kCellWidth) << cells), ...);
    text << '\n';
  };
  line("parameter", "optimizer", "group", "rate", "decay", "trains");
  for (const ParameterInfo& row : table) {
    if (!row.optimizer) {
      line(row.name, "-", "-", "-", "-", "no");
      continue;
    }
    line(row.name, row.optimizer->empty() ? "main" : *row.optimizer, row.group, row.lr,
         row.weight_decay ? c10::str(*row.weight_decay) : "?", row.frozen ? "frozen" : "yes");
  }
  return out << text.str();
}

}  // namespace tessera
