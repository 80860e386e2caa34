// LibTorch's wheels export a std::filesystem of their own, whose remove_all crashes.

#include <tessera/config.h>

#include <cstdlib>
#include <filesystem>
#include <string>

int main() {
  tessera::Config::from_string("{}");
  std::string folder = std::filesystem::temp_directory_path() / "tessera-probe-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  std::filesystem::create_directories(folder + "/a/b");
  std::filesystem::copy(folder + "/a", folder + "/c", std::filesystem::copy_options::recursive);
  return std::filesystem::remove_all(folder) == 5 ? 0 : 1;
}
