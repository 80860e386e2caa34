#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

// What the host has, and what this process may use of it. `root` holds proc/ and sys/.

namespace tessera::offload {

/// Memory that can still be taken without swapping or meeting a cgroup's limit.
/// The largest int64_t where the system does not tell.
int64_t available_host_bytes(const std::filesystem::path& root = "/");

/// Space on the file system that holds `path`, or would once it is created.
int64_t free_disk_bytes(const std::filesystem::path& path);

/// Cores that the affinity mask and cgroup quotas allow; at least 1.
int usable_cores(const std::filesystem::path& root = "/");

/// The NUMA node of a PCI device such as "0000:3B:00.0", if it has one.
std::optional<int> numa_node_of_pci(std::string_view bus_id,
                                    const std::filesystem::path& root = "/");

/// This process's resident memory now (VmRSS).
int64_t resident_bytes();
/// The most that this process, or another, has had resident (VmHWM). 0 once it has ended.
int64_t peak_resident_bytes(std::optional<int64_t> process_id = {});

}  // namespace tessera::offload
