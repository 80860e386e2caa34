#include "engine/files/json_file.h"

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
  JsonInspector(const std::filesystem::path& path, int64_t max_depth)
      : path_(path), max_depth_(max_depth) {}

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
    refuse_file(path_, "has invalid JSON: " + excerpt(message.substr(message.find(' ') + 1)),
                std::string(kGetAgain) + ", with `git lfs pull` if it is a Git LFS pointer");
  }

 private:
  bool count() {
    if (++values_ > kMaxJsonValues) {
      refuse("has more than the limit of " + std::to_string(kMaxJsonValues) + " JSON values");
    }
    return true;
  }

  bool enter() {
    if (std::ssize(keys_) == max_depth_) {
      refuse("nests JSON deeper than the limit of " + std::to_string(max_depth_));
    }
    keys_.emplace_back();
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  [[noreturn]] void refuse(const std::string& cause) const { refuse_file(path_, cause, kGetAgain); }

  const std::filesystem::path& path_;
  int64_t max_depth_;
  std::vector<std::set<std::string>> keys_;  // For each open object or array.
  int64_t values_ = 0;
};

}  // namespace

std::string read_json_text(const InputFile& file) {
  if (file.size() > kMaxJsonBytes) {
    refuse_file(file.path(),
                "has more than the limit of " + std::to_string(kMaxJsonBytes) + " bytes of JSON",
                kGetAgain);
  }
  return file.read_clean_text();
}

nlohmann::json parse_json_object(const std::filesystem::path& path, const std::string& text,
                                 int64_t max_depth) {
  // The parser would take a zero byte for the end of the text.
  if (text.find('\0') != std::string::npos) {
    refuse_file(path, "has a zero byte in its JSON", kGetAgain);
  }
  JsonInspector inspector(path, max_depth);
  nlohmann::json::sax_parse(text, &inspector);
  nlohmann::json object = nlohmann::json::parse(text);
  if (!object.is_object()) refuse_file(path, "has JSON that is not an object", kGetAgain);
  return object;
}

}  // namespace tessera::files
