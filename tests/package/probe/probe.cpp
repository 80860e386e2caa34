// LibTorch's wheels export a std::filesystem of their own, whose remove_all crashes.

#include <tessera/config.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

int main() {
  tessera::Config::from_string("{}");
  std::string folder = std::filesystem::temp_directory_path() / "tessera-probe-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  std::filesystem::create_directories(folder + "/a/b");
  std::ofstream(folder + "/a/b/file") << "text";
  std::filesystem::copy(folder + "/a", folder + "/c", std::filesystem::copy_options::recursive);
  return std::filesystem::remove_all(folder) == 7 ? 0 : 1;
}
