#include "offload/host/limits.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "tessera/error.h"

namespace tessera::offload {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// Nothing for a missing file, or a word such as "max".
std::optional<int64_t> first_number(const fs::path& file) {
  int64_t number = 0;
  if (std::ifstream(file) >> number) return number;
  return std::nullopt;
}

// From a file with lines of "key number".
std::optional<int64_t> keyed_number(const fs::path& file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    std::string word;
    int64_t number = 0;
    if (std::istringstream(line) >> word >> number && word == key) return number;
  }
  return std::nullopt;
}

// The folders of this process's cgroups and their ancestors, of both versions. Some may not exist:
// a container sees its own cgroup at the top, under the host's name for it.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 2> reclaimable;  // Keys of memory.stat.
};

constexpr std::array<MemoryFiles, 3> kMemoryFiles{{
    {"memory.max", "memory.current", {"active_file", "inactive_file"}},
    {"memory.high", "memory.current", {"active_file", "inactive_file"}},
    {"memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
}};

int64_t cgroup_headroom(const fs::path& folder, const MemoryFiles& files) {
  const auto limit = first_number(folder / files.limit);
  if (!limit) return kUnlimited;
  int64_t used = first_number(folder / files.usage).value_or(0);
  for (const char* key : files.reclaimable) {
    used -= keyed_number(folder / "memory.stat", key).value_or(0);
  }
  return std::max<int64_t>(0, *limit - std::max<int64_t>(0, used));
}

int64_t cgroup_cores(const fs::path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    quota = first_number(folder / "cpu.cfs_quota_us").value_or(0);
    period = first_number(folder / "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : kUnlimited;
}

int affinity_cores() {
  std::array<cpu_set_t, 8> mask{};  // One set holds only 1024 cores.
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

int64_t status_bytes(const std::string& process, std::string_view key) {
  return keyed_number(fs::path("/proc") / process / "status", key).value_or(0) * 1024;
}

}  // namespace

int64_t available_host_bytes(const fs::path& root) {
  const auto kibibytes = keyed_number(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : kUnlimited;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      bytes = std::min(bytes, cgroup_headroom(folder, files));
    }
  }
  return bytes;
}

int64_t free_disk_bytes(const fs::path& path) {
  std::error_code error;
  fs::path existing = fs::current_path(error) / path;
  while (!fs::exists(existing, error) && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  const fs::space_info space = fs::space(existing, error);
  if (error) {
    throw FileError("cannot tell the free space of '" + path.string() + "': " + error.message() +
                    "; check the path.");
  }
  return static_cast<int64_t>(std::min<uintmax_t>(space.available, kUnlimited));
}

int usable_cores(const fs::path& root) {
  int64_t cores = affinity_cores();
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    cores = std::min(cores, cgroup_cores(folder));
  }
  return static_cast<int>(cores);
}

std::optional<int> numa_node_of_pci(std::string_view bus_id, const fs::path& root) {
  // CUDA writes capitals, and NVML pads the domain to eight digits; sysfs does neither.
  constexpr size_t kLength = std::string_view("0000:00:00.0").size();
  while (bus_id.size() > kLength && bus_id.front() == '0') bus_id.remove_prefix(1);
  std::string name(bus_id);
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const auto node = first_number(root / "sys/bus/pci/devices" / name / "numa_node");
  if (!node || *node < 0) return std::nullopt;
  return static_cast<int>(*node);
}

int64_t resident_bytes() { return status_bytes("self", "VmRSS:"); }

int64_t peak_resident_bytes(std::optional<int64_t> process_id) {
  return status_bytes(process_id ? std::to_string(*process_id) : "self", "VmHWM:");
}

}  // namespace tessera::offload
