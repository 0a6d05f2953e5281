// A stand-in for the NVIDIA driver's library, with three GPUs of which the second may not be
// opened. FAKE_OLD_DRIVER and FAKE_OLD_CARD in the environment make them too old.

#include <cstdint>
#include <cstdio>
#include <cstdlib>

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int /*result*/) { return "no permission"; }

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = getenv("FAKE_OLD_DRIVER") == nullptr ? 13000 : 12040;
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(const char* /*device*/, int* major, int* minor) {
  *major = getenv("FAKE_OLD_CARD") == nullptr ? 9 : 7;
  *minor = *major == 7 ? 5 : 0;
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 3;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const char** device) {
  *device = index == 0 ? "GPU-aaaa" : "GPU-cccc";
  return index == 1 ? 4 : 0;
}

int nvmlDeviceGetUUID(const char* device, char* uuid, unsigned size) {
  std::snprintf(uuid, size, "%s", device);
  return 0;
}

int nvmlDeviceGetName(const char* /*device*/, char* name, unsigned size) {
  std::snprintf(name, size, "Fake GPU");
  return 0;
}

int nvmlDeviceGetMemoryInfo(const char* /*device*/, uint64_t* total_free_used) {
  total_free_used[0] = uint64_t{80} << 30;
  total_free_used[1] = uint64_t{79} << 30;
  total_free_used[2] = uint64_t{1} << 30;
  return 0;
}

int nvmlDeviceGetUtilizationRates(const char* /*device*/, unsigned* gpu_and_memory) {
  gpu_and_memory[0] = 25;
  gpu_and_memory[1] = 5;
  return 0;
}

}  // extern "C"
