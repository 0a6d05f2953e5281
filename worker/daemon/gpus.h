// Finds and measures GPUs through NVML, the NVIDIA driver's management library. It is loaded at run
// time, so that one daemon serves machines with and without it, and it takes no GPU memory. These
// functions are thread-safe.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv::daemon {

struct Gpu {
  int index = 0;  // In the driver's order, as nvidia-smi shows it.
  std::string uuid;
  std::string name;
  int64_t memory_bytes = 0;
};

struct GpuUse {
  double utilization = 0;  // From 0 to 1.
  int64_t memory_used_bytes = 0;
};

// Returns the GPUs that CUDA_VISIBLE_DEVICES shows. UNAVAILABLE if there is no driver, or it does
// not answer.
absl::StatusOr<std::vector<Gpu>> ListGpus();
// FAILED_PRECONDITION if the driver or the card is too old for the trainer.
absl::Status CheckUsable(const Gpu& gpu);
std::optional<GpuUse> Measure(const Gpu& gpu);

// Narrows and orders `gpus` as CUDA does: `visible` lists indices or prefixes of UUIDs, and ends at
// the first entry that names no single GPU. Null, for an unset variable, keeps them all.
std::vector<Gpu> VisibleGpus(const std::vector<Gpu>& gpus, const char* visible);

}  // namespace dsv::daemon
