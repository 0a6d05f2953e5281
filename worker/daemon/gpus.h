#pragma once

#include <cstdint>
#include <memory>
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

// The NVIDIA driver's management library. It is loaded at run time, so that one daemon serves
// machines with and without it, and it takes no GPU memory. Thread-safe.
class GpuDriver {
 public:
  // UNAVAILABLE if there is no driver, or it does not answer.
  static absl::StatusOr<std::unique_ptr<GpuDriver>> Load();
  ~GpuDriver();

  std::vector<Gpu> List() const;
  // FAILED_PRECONDITION if the driver or the card is too old for the trainer.
  absl::Status CheckUsable(const Gpu& gpu) const;
  std::optional<GpuUse> Measure(const Gpu& gpu) const;

 private:
  struct Library;
  explicit GpuDriver(std::unique_ptr<Library> library);

  std::unique_ptr<Library> library_;
};

// Narrows and orders `gpus` as CUDA does: `visible` lists indices or prefixes of UUIDs, and ends at
// the first entry that names no single GPU. Null, for an unset variable, keeps them all.
std::vector<Gpu> VisibleGpus(const std::vector<Gpu>& gpus, const char* visible);

// A JSON array with an object for each GPU.
std::string GpusToJson(const std::vector<Gpu>& gpus);

}  // namespace dsv::daemon
