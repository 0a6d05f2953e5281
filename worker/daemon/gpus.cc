#include "worker/daemon/gpus.h"

#include <dlfcn.h>
#include <nvml.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace dsv::daemon {
namespace {

constexpr unsigned kTextBytes = NVML_DEVICE_UUID_V2_BUFFER_SIZE;
// PyTorch's CUDA 13 build needs this driver.
constexpr int kLeastCudaVersion = 13'000;
// The trainer computes in bf16, which older cards lack.
constexpr std::pair kLeastCapability = {8, 0};

template <typename Function>
bool Resolve(void* handle, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(handle, name));
  return function != nullptr;
}

}  // namespace

struct GpuDriver::Library {
  decltype(&nvmlInit_v2) init;
  decltype(&nvmlShutdown) shutdown;
  decltype(&nvmlErrorString) error_string;
  decltype(&nvmlDeviceGetCount_v2) count;
  decltype(&nvmlDeviceGetHandleByIndex_v2) device;
  decltype(&nvmlDeviceGetUUID) uuid;
  decltype(&nvmlDeviceGetName) name;
  decltype(&nvmlDeviceGetMemoryInfo) memory;
  decltype(&nvmlDeviceGetUtilizationRates) utilization;
  decltype(&nvmlSystemGetCudaDriverVersion_v2) cuda_version;
  decltype(&nvmlDeviceGetCudaComputeCapability) capability;
};

absl::StatusOr<std::unique_ptr<GpuDriver>> GpuDriver::Load() {
  void* const handle = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return absl::UnavailableError("no NVIDIA driver is installed");
  auto library = std::make_unique<Library>();
  if (!Resolve(handle, "nvmlInit_v2", library->init) ||
      !Resolve(handle, "nvmlShutdown", library->shutdown) ||
      !Resolve(handle, "nvmlErrorString", library->error_string) ||
      !Resolve(handle, "nvmlDeviceGetCount_v2", library->count) ||
      !Resolve(handle, "nvmlDeviceGetHandleByIndex_v2", library->device) ||
      !Resolve(handle, "nvmlDeviceGetUUID", library->uuid) ||
      !Resolve(handle, "nvmlDeviceGetName", library->name) ||
      !Resolve(handle, "nvmlDeviceGetMemoryInfo", library->memory) ||
      !Resolve(handle, "nvmlDeviceGetUtilizationRates", library->utilization) ||
      !Resolve(handle, "nvmlSystemGetCudaDriverVersion_v2", library->cuda_version) ||
      !Resolve(handle, "nvmlDeviceGetCudaComputeCapability", library->capability)) {
    return absl::UnavailableError(absl::StrCat("the NVIDIA driver is too old: ", dlerror()));
  }
  if (const nvmlReturn_t result = library->init(); result != NVML_SUCCESS) {
    return absl::UnavailableError(
        absl::StrCat("the NVIDIA driver does not answer: ", library->error_string(result)));
  }
  return std::unique_ptr<GpuDriver>(new GpuDriver(std::move(library)));
}

GpuDriver::GpuDriver(std::unique_ptr<Library> library) : library_(std::move(library)) {}

GpuDriver::~GpuDriver() { library_->shutdown(); }

std::vector<Gpu> GpuDriver::List() const {
  std::vector<Gpu> gpus;
  unsigned count = 0;
  if (library_->count(&count) != NVML_SUCCESS) return gpus;
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t device = nullptr;
    std::array<char, kTextBytes> uuid{};
    std::array<char, kTextBytes> name{};
    nvmlMemory_t memory{};
    // The count includes GPUs that a container may not open.
    if (library_->device(index, &device) != NVML_SUCCESS ||
        library_->uuid(device, uuid.data(), kTextBytes) != NVML_SUCCESS) {
      continue;
    }
    // A GPU is still of use if these two fail: a size of 0 stands for an unknown one.
    library_->name(device, name.data(), kTextBytes);
    library_->memory(device, &memory);
    gpus.push_back(
        {static_cast<int>(index), uuid.data(), name.data(), static_cast<int64_t>(memory.total)});
  }
  return gpus;
}

absl::Status GpuDriver::CheckUsable(const Gpu& gpu) const {
  if (int version = 0;
      library_->cuda_version(&version) == NVML_SUCCESS && version < kLeastCudaVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver runs CUDA up to %d.%d; DSV needs CUDA 13, from driver 580 on. "
        "--device cpu does without",
        version / 1000, version % 1000 / 10));
  }
  nvmlDevice_t device = nullptr;
  std::pair<int, int> capability;
  if (library_->device(gpu.index, &device) != NVML_SUCCESS ||
      library_->capability(device, &capability.first, &capability.second) != NVML_SUCCESS ||
      capability >= kLeastCapability) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "GPU %d (%s) has compute capability %d.%d; allowed: %d.%d or more, which bf16 needs. "
      "--gpus can leave it out",
      gpu.index, gpu.name, capability.first, capability.second, kLeastCapability.first,
      kLeastCapability.second));
}

std::optional<GpuUse> GpuDriver::Measure(const Gpu& gpu) const {
  nvmlDevice_t device = nullptr;
  nvmlMemory_t memory{};
  nvmlUtilization_t utilization{};
  if (library_->device(gpu.index, &device) != NVML_SUCCESS ||
      library_->memory(device, &memory) != NVML_SUCCESS ||
      library_->utilization(device, &utilization) != NVML_SUCCESS) {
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

std::string GpusToJson(const std::vector<Gpu>& gpus) {
  const auto append = [](std::string* out, const Gpu& gpu) {
    absl::StrAppendFormat(out, R"({"uuid": "%s", "name": "%s", "memory_bytes": %d})",
                          absl::CEscape(gpu.uuid), absl::CEscape(gpu.name), gpu.memory_bytes);
  };
  return absl::StrCat("[", absl::StrJoin(gpus, ", ", append), "]");
}

}  // namespace dsv::daemon
