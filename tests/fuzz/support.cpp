#include "tests/fuzz/support.h"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "engine/files/file.h"

namespace tessera::fuzz {
namespace {

struct Workplace {
  Workplace() { promise(mkdtemp(path.data()) != nullptr, "there is room for files"); }
  Workplace(const Workplace&) = delete;
  ~Workplace() { files::remove_tree(path); }

  std::string path = std::filesystem::temp_directory_path() / "tessera-fuzz-XXXXXX";
};

}  // namespace

void promise(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("broken promise: ") + what);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != std::string_view::npos;) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  parts.push_back(text);
  return parts;
}

std::filesystem::path put(const std::string& name, std::string_view content) {
  static const Workplace kWorkplace;
  std::filesystem::path file = kWorkplace.path + "/" + name;
  std::filesystem::create_directories(file.parent_path());
  std::filesystem::remove(file);  // Truncating would make some file systems flush.
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace tessera::fuzz
