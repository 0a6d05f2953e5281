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

// A place for one rank, and how a trainer is pointed at it.
struct LocalSlot {
  v1::Slot offer;  // What the coordinator is told.
  std::optional<Gpu> gpu;
  std::string device;  // The trainer's --device.
  int threads = 1;
  std::map<std::string, std::string> environment;
};

struct SlotOptions {
  int cpu_slots = 1;
  int threads = 0;        // For each rank; 0 shares the cores out evenly.
  std::vector<int> gpus;  // Indices among the visible GPUs; empty takes them all.
  int share_gpus = 0;     // Slots on each GPU; 0 gives a rank its GPU to itself.
};

std::vector<LocalSlot> CpuSlots(const SlotOptions& options, const Machine& machine);

// `daemon_id` must differ between daemons that share a GPU.
absl::StatusOr<std::vector<LocalSlot>> GpuSlots(const SlotOptions& options, const Machine& machine,
                                                const std::vector<Gpu>& visible,
                                                const std::string& daemon_id);

}  // namespace dsv::daemon
