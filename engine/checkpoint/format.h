#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "offload/range.h"

// What the writer and the reader of checkpoints agree on. docs/checkpoint-format.md describes it.
namespace tessera::checkpoints {

using Json = nlohmann::json;
using offload::Range;

/// The newest. Only a checkpoint with corrections or exponents has it.
inline constexpr int kVersion = 2;
inline constexpr const char* kManifest = "manifest.json";
inline constexpr int64_t kChunkBytes = 4 << 20;
/// The remedy for a damaged file.
inline constexpr std::string_view kRestore = "restore it from a copy, or load an earlier tag";

// Tensor names start with their kind.
inline const std::string kWeights = "weights/";
inline const std::string kBuffers = "buffers/";
inline const std::string kGradients = "gradients/";
// These come before the whole name of the compact tensor that they belong to.
inline const std::string kCorrections = "corrections/";
inline const std::string kExponents = "exponents/";
inline std::string slot_prefix(int slot) { return "moment" + std::to_string(slot) + "/"; }
inline std::string ema_prefix(const std::string& name) { return "ema/" + name + "/"; }
inline std::string rank_prefix(int rank) { return "rank" + std::to_string(rank) + "/"; }

std::string shard_name(int rank, int64_t sequence);

/// Throws `FileError` if links lead `path` out of `folder`.
void require_inside(const std::filesystem::path& folder, const std::filesystem::path& path);

/// Sixteen hexadecimal digits of XXH3.
std::string checksum(std::span<const std::byte> data);

/// The manifest's text, which opens with the checksum of the rest.
std::string seal(const Json& manifest);
bool is_sealed(std::string_view text);

/// A tensor's shape, and the order in which its elements are stored.
struct Shape {
  static Shape of(std::span<const int64_t> sizes, std::span<const int64_t> strides);
  int64_t numel() const;
  /// Of the stored elements.
  std::vector<int64_t> strides() const;

  std::vector<int64_t> sizes;
  /// The dimensions from the slowest to the fastest. Empty for their own order.
  std::vector<int64_t> order = {};
};

/// How a run has changed a buffer since its start.
struct Changes {
  bool resized = false;
  bool retyped = false;
};
// In an exported file, these are keys of the metadata, followed by the buffer's name.
inline const std::string kResizedKey = "tessera.resized:";
inline const std::string kRetypedKey = "tessera.retyped:";

// These throw for another type, where a loop over it would take null for an empty one.
inline const Json::array_t& elements_of(const Json& array) {
  return array.get_ref<const Json::array_t&>();
}
inline const Json::object_t& members_of(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}

/// A manifest's number that may be NaN or infinite, which JSON's cannot. Some manifests of version
/// 1 have null for such a rate, which reads as NaN.
Json from_double(double value);
double to_double(const Json& value);

}  // namespace tessera::checkpoints
