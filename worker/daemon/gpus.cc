#include "worker/daemon/gpus.h"

#include <dlfcn.h>
#include <nvml.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace dsv::daemon {
namespace {

constexpr unsigned kTextBytes = NVML_DEVICE_UUID_V2_BUFFER_SIZE;
// PyTorch's CUDA 13 build needs this driver.
constexpr int kLeastCudaVersion = 13'000;
// The trainer computes in bf16, which older cards lack.
constexpr std::pair kLeastCapability = {8, 0};

void* Library() {
  static void* const handle = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  return handle;
}

// Looks up a function in the loaded NVML library, and casts it to the type in NVML's header.
#define DSV_NVML(function) reinterpret_cast<decltype(&(function))>(dlsym(Library(), #function))

}  // namespace

absl::StatusOr<std::vector<Gpu>> ListGpus() {
  if (Library() == nullptr) return absl::UnavailableError("no NVIDIA driver is installed");
  // A driver that has this function also has the others that this file calls, which are older.
  if (DSV_NVML(nvmlSystemGetCudaDriverVersion_v2) == nullptr) {
    return absl::UnavailableError(absl::StrCat("the NVIDIA driver is too old: ", dlerror()));
  }
  if (const nvmlReturn_t result = DSV_NVML(nvmlInit_v2)(); result != NVML_SUCCESS) {
    return absl::UnavailableError(
        absl::StrCat("the NVIDIA driver does not answer: ", DSV_NVML(nvmlErrorString)(result)));
  }
  std::vector<Gpu> gpus;
  unsigned count = 0;
  if (DSV_NVML(nvmlDeviceGetCount_v2)(&count) != NVML_SUCCESS) return gpus;
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t device = nullptr;
    std::array<char, kTextBytes> uuid{};
    std::array<char, kTextBytes> name{};
    nvmlMemory_t memory{};
    // The count includes GPUs that a container may not open.
    if (DSV_NVML(nvmlDeviceGetHandleByIndex_v2)(index, &device) != NVML_SUCCESS ||
        DSV_NVML(nvmlDeviceGetUUID)(device, uuid.data(), kTextBytes) != NVML_SUCCESS) {
      continue;
    }
    // The GPU is still usable if these two calls fail. A memory size of 0 means unknown.
    DSV_NVML(nvmlDeviceGetName)(device, name.data(), kTextBytes);
    DSV_NVML(nvmlDeviceGetMemoryInfo)(device, &memory);
    gpus.push_back(
        {static_cast<int>(index), uuid.data(), name.data(), static_cast<int64_t>(memory.total)});
  }
  return VisibleGpus(gpus, getenv("CUDA_VISIBLE_DEVICES"));
}

absl::Status CheckUsable(const Gpu& gpu) {
  if (int version = 0; DSV_NVML(nvmlSystemGetCudaDriverVersion_v2)(&version) == NVML_SUCCESS &&
                       version < kLeastCudaVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver runs CUDA up to %d.%d; DSV needs CUDA 13, from driver 580 on. "
        "--device cpu runs without GPUs",
        version / 1000, version % 1000 / 10));
  }
  nvmlDevice_t device = nullptr;
  std::pair<int, int> capability;
  if (DSV_NVML(nvmlDeviceGetHandleByIndex_v2)(gpu.index, &device) != NVML_SUCCESS ||
      DSV_NVML(nvmlDeviceGetCudaComputeCapability)(device, &capability.first, &capability.second) !=
          NVML_SUCCESS ||
      capability >= kLeastCapability) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "GPU %d (%s) has compute capability %d.%d; allowed: %d.%d or more, which bf16 needs. "
      "--gpus can leave it out",
      gpu.index, gpu.name, capability.first, capability.second, kLeastCapability.first,
      kLeastCapability.second));
}

std::optional<GpuUse> Measure(const Gpu& gpu) {
  nvmlDevice_t device = nullptr;
  nvmlMemory_t memory{};
  nvmlUtilization_t utilization{};
  if (DSV_NVML(nvmlDeviceGetHandleByIndex_v2)(gpu.index, &device) != NVML_SUCCESS ||
      DSV_NVML(nvmlDeviceGetMemoryInfo)(device, &memory) != NVML_SUCCESS ||
      DSV_NVML(nvmlDeviceGetUtilizationRates)(device, &utilization) != NVML_SUCCESS) {
    return std::nullopt;
  }
  return GpuUse{utilization.gpu / 100.0, static_cast<int64_t>(memory.used)};
}

std::vector<Gpu> VisibleGpus(const std::vector<Gpu>& gpus, const char* visible) {
  if (visible == nullptr) return gpus;
  std::vector<Gpu> chosen;
  for (const absl::string_view part : absl::StrSplit(visible, ',')) {
    const std::string entry(absl::StripAsciiWhitespace(part));
    const auto named = [&](const Gpu& gpu) {
      return entry.starts_with("GPU-") ? gpu.uuid.starts_with(entry)
                                       : entry == absl::StrCat(&gpu - gpus.data());
    };
    if (std::ranges::count_if(gpus, named) != 1) break;
    const Gpu& gpu = *std::ranges::find_if(gpus, named);
    if (std::ranges::count(chosen, gpu.uuid, &Gpu::uuid) > 0) break;
    chosen.push_back(gpu);
  }
  return chosen;
}

}  // namespace dsv::daemon
