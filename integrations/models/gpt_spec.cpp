#include "integrations/models/gpt_spec.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <charconv>
#include <set>
#include <string>
#include <vector>

#include "tessera/error.h"

namespace tessera::models {
namespace {

struct SpecField {
  std::string_view name;
  int64_t GptSpec::*member;
  int64_t limit;  ///< Far above any real model, and low enough for the count to fit 64 bits.
};

constexpr std::array<SpecField, 4> kSpecFields = {{{"layers", &GptSpec::layers, 1 << 12},
                                                   {"width", &GptSpec::width, 1 << 17},
                                                   {"heads", &GptSpec::heads, 1 << 17},
                                                   {"vocab", &GptSpec::vocab, 1 << 24}}};
constexpr int64_t kMaxPositions = 1 << 24;

[[noreturn]] void refuse_spec(std::string_view spec, const std::string& cause) {
  throw UsageError("model '" + std::string(spec) + "': " + cause +
                   "; write it like gpt:layers=6,width=512,heads=8,vocab=256");
}

/// Applies one "name=value" and returns the name.
std::string_view assign_field(GptSpec& spec, const std::string& item, std::string_view text) {
  const size_t equals = item.find('=');
  const std::string name = boost::trim_copy(item.substr(0, equals));
  const auto* field = std::find_if(kSpecFields.begin(), kSpecFields.end(),
                                   [&](const SpecField& known) { return known.name == name; });
  if (field == kSpecFields.end()) refuse_spec(text, "there is no setting '" + name + "'");

  const std::string digits =
      equals == std::string::npos ? "" : boost::trim_copy(item.substr(equals + 1));
  const char* end = digits.data() + digits.size();
  int64_t value = 0;
  if (std::from_chars(digits.data(), end, value).ptr != end || value < 1 || value > field->limit) {
    refuse_spec(text, name + " must be a whole number from 1 to " + std::to_string(field->limit));
  }
  spec.*field->member = value;
  return field->name;
}

}  // namespace

GptSpec GptSpec::parse(std::string_view text, int64_t positions) {
  if (positions < 1 || positions > kMaxPositions) {
    throw UsageError("the sequence length must be from 1 to " + std::to_string(kMaxPositions) +
                     ", not " + std::to_string(positions));
  }
  constexpr std::string_view kPrefix = "gpt:";
  if (text != "gpt" && !text.starts_with(kPrefix)) refuse_spec(text, "only gpt is built in");

  GptSpec spec{.positions = positions};
  std::vector<std::string> items;
  boost::split(items, text.substr(std::min(text.size(), kPrefix.size())),
               [](char c) { return c == ','; });
  std::set<std::string_view> seen;
  for (const std::string& item : items) {
    if (boost::trim_copy(item).empty()) continue;
    const std::string_view name = assign_field(spec, item, text);
    if (!seen.insert(name).second) refuse_spec(text, std::string(name) + " is given twice");
  }
  if (spec.width % spec.heads != 0) {
    refuse_spec(text, "width " + std::to_string(spec.width) + " is not a multiple of heads " +
                          std::to_string(spec.heads));
  }
  return spec;
}

int64_t GptSpec::parameter_count() const {
  const int64_t block = 12 * width * width + 13 * width;
  return (vocab + positions) * width + layers * block + 2 * width;
}

}  // namespace tessera::models
