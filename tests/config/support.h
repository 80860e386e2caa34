#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>

#include "engine/config/resolve.h"
#include "tessera/error.h"
#include "tests/host/scratch.h"

namespace tessera::config {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

/// An input, and what is expected of it.
struct Case {
  std::string given;
  std::string expected;
};

template <class Call>
std::string error_of(Call call) {
  return test::message_of<ConfigError>(call);
}

/// Resolves the top-level `keys`, which start on line 1, together with a micro-batch of 1.
inline Resolved resolved(const std::string& keys, const ResolveOptions& options = {}) {
  return resolve(Config::from_string(keys + "\ntrain_micro_batch_size_per_gpu: 1"), options);
}

inline Settings settings(const std::string& keys) { return resolved(keys).settings; }

inline std::string refusal(const std::string& keys, const ResolveOptions& options = {}) {
  return error_of([&] { resolved(keys, options); });
}

/// One line for each, after its level.
inline std::string remarks(const std::string& keys, const ResolveOptions& options = {}) {
  std::string lines;
  for (const auto& [level, text] : resolved(keys, options).remarks) {
    lines += (level == LogLevel::warning ? "warning: " : "notice: ") + text + '\n';
  }
  return lines;
}

}  // namespace tessera::config
