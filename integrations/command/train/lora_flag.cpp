#include "integrations/command/train/lora_flag.h"

#include <boost/algorithm/string/trim.hpp>
#include <boost/lexical_cast/try_lexical_convert.hpp>
#include <set>
#include <sstream>

#include "engine/files/file.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

std::vector<std::string> trimmed_parts(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);)
    parts.push_back(boost::trim_copy(part));
  return parts;
}

bool read_part(const std::string& key, const std::string& value, LoraOptions& lora) {
  using boost::conversion::try_lexical_convert;
  if (key == "rank") return try_lexical_convert(value, lora.rank);
  if (key == "alpha") return try_lexical_convert(value, lora.alpha);
  if (key == "dropout") return try_lexical_convert(value, lora.dropout);
  if (key == "targets") lora.targets = trimmed_parts(value, '+');
  return key == "targets" && !value.empty();
}

}  // namespace

LoraOptions parse_lora(const std::string& text) {
  LoraOptions lora;
  std::set<std::string> seen;
  for (const std::string& part : trimmed_parts(text, ',')) {
    if (part.empty()) continue;
    const std::vector<std::string> pair = trimmed_parts(part, '=');
    if (pair.size() == 2 && seen.insert(pair[0]).second && read_part(pair[0], pair[1], lora))
      continue;
    throw UsageError("--lora has " + files::excerpt(part) + "; give each part at most once, as " +
                     "in rank=16,alpha=32,targets=q_proj+v_proj,dropout=0.05");
  }
  if (!seen.contains("alpha")) lora.alpha = 2 * static_cast<double>(lora.rank);
  return lora;
}

}  // namespace tessera::training
