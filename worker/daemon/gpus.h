// Lists and monitors GPUs through NVML, the NVIDIA driver's management library, which takes no GPU
// memory. NVML is loaded at run time, so the daemon also runs on machines without it. These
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

// Filters and orders `gpus` as CUDA does. `visible` is the value of CUDA_VISIBLE_DEVICES: indices
// or UUID prefixes, read up to the first entry that matches no single GPU. Null keeps all GPUs.
std::vector<Gpu> VisibleGpus(const std::vector<Gpu>& gpus, const char* visible);

}  // namespace dsv::daemon
