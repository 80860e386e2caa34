#include <span>

#include "engine/config/hjson.h"
#include "engine/config/resolve.h"
#include "tests/config/invariants.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

/// Of UTF-8 text, as Windows would save it.
std::string windows_form(std::string_view text) {
  std::string saved(files::kUtf8Mark);
  for (const char c : text) saved.append(c == '\n' ? "\r" : "") += c;
  return saved;
}

}  // namespace

bool config_target(std::string_view input) {
  const std::vector<std::string_view> parts = split(input, "\n--set ");
  const std::string_view text = parts[0];
  Config read;
  if (!passes<ConfigError>([&] { read = Config::from_string(text); })) return false;
  if (!text.starts_with(files::kUtf8Mark) && text.find('\r') == std::string_view::npos) {
    promise(Config::from_string(windows_form(text)).to_json() == read.to_json(),
            "a mark and CRLF change nothing");
  }
  for (const std::string_view assignment : std::span(parts).subspan(1)) {
    const Config before = read;
    if (!passes<ConfigError>([&] { read.assign(assignment); })) {
      promise(config::differences(before, read).empty(), "a refused --set changes nothing");
    }
  }
  const std::string json = read.to_json();
  promise(config::to_json(config::parse_saved(json)) == json, "a saved config reads back");
  return config::exercise(json) == config::Verdict::accepted;
}

}  // namespace tessera::fuzz
