#include "worker/daemon/slots.h"
#include "common/system/status_macros.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace dsv::daemon {
namespace {

// A GPU rank's threads only load data and queue kernels.
constexpr int kMaxGpuRankThreads = 8;

// Reads NCCL's configuration files, in NCCL's order. NCCL prefers environment variables to the
// files, so DSV's default variables would otherwise override a site's settings.
std::map<std::string, std::string> NcclFileSettings() {
  const char* const named = std::getenv("NCCL_CONF_FILE");
  const passwd* const user = getpwuid(getuid());
  std::string own_file = user == nullptr ? "" : absl::StrCat(user->pw_dir, "/.nccl.conf");
  if (named != nullptr && *named != '\0') own_file = named;
  std::map<std::string, std::string> settings;
  for (const std::string& path : {own_file, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      const size_t equals = line.find('=');
      const std::string name = line.substr(0, equals);
      if (name.starts_with("NCCL_") && equals != std::string::npos &&
          std::getenv(name.c_str()) == nullptr) {
        settings.try_emplace(name, line.substr(equals + 1));
      }
    }
  }
  return settings;
}

}  // namespace

std::vector<LocalSlot> CpuSlots(const SlotOptions& options, const Machine& machine) {
  LocalSlot slot{.device = "cpu"};
  slot.threads =
      options.threads > 0 ? options.threads : std::max(machine.cores / options.cpu_slots, 1);
  slot.offer.set_kind(v1::DEVICE_KIND_CPU);
  slot.offer.set_device_name(
      absl::StrCat("CPU, ", slot.threads, slot.threads == 1 ? " thread" : " threads"));
  slot.offer.set_memory_bytes(machine.memory_bytes / options.cpu_slots);
  return std::vector<LocalSlot>(options.cpu_slots, slot);
}

absl::StatusOr<std::vector<LocalSlot>> GpuSlots(const SlotOptions& options, const Machine& machine,
                                                const std::vector<Gpu>& visible,
                                                const std::string& daemon_id) {
  std::vector<Gpu> gpus = options.gpus.empty() ? visible : std::vector<Gpu>();
  std::set<int> taken;
  for (const int index : options.gpus) {
    if (index < 0 || index >= std::ssize(visible) || !taken.insert(index).second) {
      return Invalid("--gpus is ", absl::StrJoin(options.gpus, ","),
                     "; allowed: different indices below ", visible.size());
    }
    gpus.push_back(visible[index]);
  }
  // A rank sees all of the daemon's GPUs, since NCCL needs that to use the links between them.
  const std::string uuids =
      absl::StrJoin(gpus, ",", [](std::string* out, const Gpu& gpu) { *out += gpu.uuid; });
  const int shares = std::max(options.share_gpus, 1);
  const int count = shares * static_cast<int>(gpus.size());

  const std::map<std::string, std::string> nccl_settings = NcclFileSettings();
  std::vector<LocalSlot> slots(count);
  for (int index = 0; index < count; ++index) {
    LocalSlot& slot = slots[index];
    slot.gpu = gpus[index / shares];
    slot.device = absl::StrCat("cuda:", index / shares);
    slot.threads = options.threads > 0 ? options.threads
                                       : std::clamp(machine.cores / count, 1, kMaxGpuRankThreads);
    slot.offer.set_kind(v1::DEVICE_KIND_GPU);
    slot.offer.set_device_name(slot.gpu->name);
    slot.offer.set_memory_bytes(slot.gpu->memory_bytes / shares);
    slot.environment.insert(nccl_settings.begin(), nccl_settings.end());
    slot.environment["CUDA_VISIBLE_DEVICES"] = uuids;
    if (options.share_gpus > 0) {
      // NCCL rejects two ranks on one GPU, unless it believes that they are on different machines.
      slot.environment["NCCL_HOSTID"] = absl::StrCat("dsv-", daemon_id, "-", index);
      slot.environment["NCCL_SOCKET_IFNAME"] = "lo";
      slot.environment["NCCL_IB_DISABLE"] = "1";
    }
  }
  return slots;
}

}  // namespace dsv::daemon
