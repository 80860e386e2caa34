#pragma once

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "engine/files/json_file.h"

// What the readers of a .pt2 file's JSON share.
namespace tessera::exported {

using Json = nlohmann::json;

/// Thrown for what is wrong with the JSON. `read_json` names the file.
struct Refusal {
  std::string cause;
  std::string remedy = "export the model again";
};

/// Returns `read(object)`, and turns any surprise in the structure into a `FileError`.
auto read_json(const std::filesystem::path& file, const std::string& text, const auto& read) {
  constexpr int64_t kMaxDepth = 100;  // Each subgraph takes seven levels.
  const Json object = files::parse_json_object(file, text, kMaxDepth);
  try {
    return read(object);
  } catch (const Json::exception& error) {
    files::refuse_file(file, "does not follow PyTorch's schema: " + files::excerpt(error.what()),
                       Refusal().remedy);
  } catch (const Refusal& refusal) {
    files::refuse_file(file, refusal.cause, refusal.remedy);
  }
}

inline const Json::array_t& elements(const Json& list) {
  return list.get_ref<const Json::array_t&>();
}
inline const Json::object_t& members(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}
inline const std::string& text_of(const Json& text) { return text.get_ref<const std::string&>(); }

/// Of a module or a tensor.
inline std::string dotted_name(const std::string& name) {
  constexpr int64_t kMaxDepth = 100;
  if (("." + name + ".").find("..") != std::string::npos ||
      std::ranges::count(name, '.') >= kMaxDepth) {
    throw Refusal{"has the impossible name " + files::excerpt(name)};
  }
  return name;
}

/// The tag and the content of one of the schema's unions.
inline const std::pair<const std::string, Json>& choice_of(const Json& object) {
  if (members(object).size() != 1) throw Refusal{"has a union without exactly one member"};
  return *members(object).begin();
}

inline int64_t integer_of(const Json& number) {
  if (number.is_number_unsigned() ? number.get<uint64_t>() <= INT64_MAX
                                  : number.is_number_integer()) {
    return number.get<int64_t>();
  }
  throw Refusal{"has " + files::excerpt(number.dump()) + " for an integer"};
}

/// Of one of the schema's enumerations.
inline int code_of(const Json& number) {
  constexpr int64_t kUnknown = 1000;
  return static_cast<int>(std::clamp<int64_t>(integer_of(number), 0, kUnknown));
}

/// The file's number for the strided layout.
inline constexpr int kStrided = 7;

}  // namespace tessera::exported
