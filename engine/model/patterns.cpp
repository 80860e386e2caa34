#include "engine/model/patterns.h"

#include <fnmatch.h>

#include <boost/algorithm/string/replace.hpp>

namespace tessera {

bool fits(std::string_view pattern, const std::string& text) {
  // A name may have brackets, which to fnmatch would open a set.
  const std::string glob = boost::replace_all_copy(std::string(pattern), "[", "[[]");
  return fnmatch(glob.c_str(), text.c_str(), FNM_NOESCAPE) == 0;
}

std::optional<std::string> fitting_part(std::string_view pattern, const std::string& name) {
  for (size_t end = name.find('.');; end = name.find('.', end + 1)) {
    if (std::string part = name.substr(0, end); fits(pattern, part)) return part;
    if (end == std::string::npos) return {};
  }
}

}  // namespace tessera
