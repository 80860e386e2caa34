#include "engine/files/json_file.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::files {
namespace {

// A first pass that builds nothing. The library's own parser keeps the last of two equal keys, and
// takes quadratic time when it is given a callback.
class JsonInspector final : public nlohmann::json::json_sax_t {
 public:
  explicit JsonInspector(const InputFile& file) : file_(file) {}

  bool null() override { return count(); }
  bool boolean(bool) override { return count(); }
  bool number_integer(number_integer_t) override { return count(); }
  bool number_unsigned(number_unsigned_t) override { return count(); }
  bool number_float(number_float_t, const string_t&) override { return count(); }
  bool string(string_t&) override { return count(); }
  bool binary(binary_t&) override { return count(); }
  bool start_object(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(size_t) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) refuse("names " + excerpt(name) + " twice");
    return true;
  }

  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) override {
    const std::string_view message = error.what();
    refuse("has invalid JSON: " + excerpt(message.substr(message.find(' ') + 1)));
  }

 private:
  bool count() {
    if (++values_ > kMaxJsonValues) {
      refuse("has more than the limit of " + std::to_string(kMaxJsonValues) + " JSON values");
    }
    return true;
  }

  bool enter() {
    if (std::ssize(keys_) == kMaxJsonDepth) {
      refuse("nests JSON deeper than the limit of " + std::to_string(kMaxJsonDepth));
    }
    keys_.emplace_back();
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    refuse_file(file_.path(), cause, kGetAgain);
  }

  const InputFile& file_;
  std::vector<std::set<std::string>> keys_;  // For each open object or array.
  int64_t values_ = 0;
};

struct MistakenKind {
  std::string_view start;
  const char* kind;
  const char* remedy;
};

constexpr const char* kConvert = "convert it with Python's safetensors.torch.save_file";
constexpr std::array<MistakenKind, 10> kMistakenKinds{{
    {"version https://git-lfs", "a Git LFS pointer", "fetch its content with `git lfs pull`"},
    {"PK\x03\x04", "a zip archive, as torch.save writes", kConvert},
    {"\x80\x02", "a Python pickle", kConvert},
    {"\x80\x03", "a Python pickle", kConvert},
    {"\x80\x04", "a Python pickle", kConvert},
    {"\x80\x05", "a Python pickle", kConvert},
    {"GGUF", "a GGUF file", "use the model's safetensors files"},
    {"<!", "a web page", "download the file itself, not the page about it"},
    {"\xff\xfe", "UTF-16 text", "save it as UTF-8"},
    {"\xfe\xff", "UTF-16 text", "save it as UTF-8"},
}};

}  // namespace

nlohmann::json read_json_object(const InputFile& file, int64_t offset, int64_t bytes) {
  if (bytes > kMaxJsonBytes) {
    refuse_file(file.path(),
                "has more than the limit of " + std::to_string(kMaxJsonBytes) + " bytes of JSON",
                kGetAgain);
  }
  const std::string text = file.read_text(offset, bytes);
  // The parser would take a zero byte for the end of the text.
  if (text.find('\0') != std::string::npos) {
    refuse_file(file.path(), "has a zero byte in its JSON, so it is damaged or not UTF-8",
                kGetAgain);
  }
  JsonInspector inspector(file);
  nlohmann::json::sax_parse(text, &inspector);
  nlohmann::json object = nlohmann::json::parse(text);
  if (!object.is_object()) refuse_file(file.path(), "has JSON that is not an object", kGetAgain);
  return object;
}

void refuse_mistaken_kind(const InputFile& file) {
  const std::string start = file.read_text(0, std::min<int64_t>(file.size(), 32));
  for (const MistakenKind& mistake : kMistakenKinds) {
    if (start.starts_with(mistake.start)) {
      refuse_file(file.path(), std::string("is ") + mistake.kind, mistake.remedy);
    }
  }
}

}  // namespace tessera::files
