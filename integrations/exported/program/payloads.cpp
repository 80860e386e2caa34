#include "integrations/exported/program/program.h"
#include "integrations/exported/program/schema_json.h"

namespace tessera::exported {
namespace {

/// Of any count of elements, so that their bytes fit an integer.
constexpr int64_t kMaxElements = int64_t{1} << 48;

Payload read_payload(const std::string& name, const Json& entry) {
  const auto refuse = [&](const std::string& cause, const std::string& remedy = Refusal().remedy) {
    throw Refusal{"holds " + files::excerpt(name) + " " + cause, remedy};
  };
  if (entry.at("use_pickle").get<bool>()) {
    refuse("as a pickle, which tessera does not read",
           "export the model with plain tensors, without tensor subclasses or script objects");
  }
  const Json& meta = entry.at("tensor_meta");
  if (code_of(meta.at("layout")) != kStrided) refuse("as a sparse tensor", "make it dense");
  const auto bounded = [&](__int128_t count) {
    if (count < 0 || count > kMaxElements) refuse("with an impossible size");
    return static_cast<int64_t>(count);
  };
  const auto count = [&](const Json& number) {
    if (!number.contains("as_int"))
      refuse("with a dynamic size", "write .detach() in place of .data");
    return bounded(integer_of(number["as_int"]));
  };
  Payload payload{.record = text_of(entry.at("path_name")),
                  .dtype = code_of(meta.at("dtype")),
                  .sizes = {},
                  .strides = {},
                  .offset = count(meta.at("storage_offset")),
                  .extent = 1,
                  .requires_grad = meta.at("requires_grad").get<bool>(),
                  .device = text_of(meta.at("device").at("type")),
                  .is_parameter = entry.at("is_param").get<bool>()};
  if (payload.device == "meta") {
    refuse("on the meta device, where an export loses its ties and constants",
           "export the model with its weights on the CPU or a GPU");
  }
  int64_t numel = 1;
  for (size_t i = 0; i < elements(meta.at("sizes")).size(); ++i) {
    const __int128_t size = payload.sizes.emplace_back(count(meta.at("sizes").at(i)));
    const int64_t stride = payload.strides.emplace_back(count(meta.at("strides").at(i)));
    numel = bounded(numel * std::max<__int128_t>(size, 1));
    if (size > 0) payload.extent = bounded(payload.extent + ((size - 1) * stride));
  }
  if (std::ranges::count(payload.sizes, 0) > 0) payload.offset = payload.extent = 0;
  return payload;
}

}  // namespace

std::map<std::string, Payload> parse_payloads(const std::filesystem::path& file,
                                              const std::string& json) {
  return read_json(file, json, [](const Json& object) {
    std::map<std::string, Payload> payloads;
    for (const auto& [name, entry] : members(object.at("config"))) {
      payloads.emplace(dotted_name(name), read_payload(name, entry));
    }
    return payloads;
  });
}

}  // namespace tessera::exported
