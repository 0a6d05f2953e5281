#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/system/machine.h"
#include "dsv/v1/job_service.pb.h"
#include "worker/daemon/gpus.h"

namespace dsv::daemon {

// A slot is the share of a machine that runs one rank: a GPU, or some CPU cores.
struct LocalSlot {
  v1::Slot offer;  // The slot as it is described to the coordinator.
  std::optional<Gpu> gpu;
  std::string device;  // The trainer's --device.
  int threads = 1;
  std::map<std::string, std::string> environment;
};

struct SlotOptions {
  int cpu_slots = 1;
  int threads = 0;        // Threads per rank; 0 divides the cores evenly.
  std::vector<int> gpus;  // Indices among the visible GPUs; empty takes them all.
  int share_gpus = 0;     // Slots per GPU; 0 means that GPUs are not shared.
};

std::vector<LocalSlot> CpuSlots(const SlotOptions& options, const Machine& machine);

// `daemon_id` must differ between daemons that share a GPU.
absl::StatusOr<std::vector<LocalSlot>> GpuSlots(const SlotOptions& options, const Machine& machine,
                                                const std::vector<Gpu>& visible,
                                                const std::string& daemon_id);

}  // namespace dsv::daemon
