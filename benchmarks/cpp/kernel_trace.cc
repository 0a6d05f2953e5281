// A library that logs each kernel that a process runs on its GPU, as a line with the start, the end
// (both in nanoseconds) and the name. The CUDA driver loads it from CUDA_INJECTION64_PATH, and it
// writes to the file DSV_KERNEL_TRACE. The last few hundred records are lost at exit.

#include <cupti.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>

namespace {

constexpr size_t kBufferBytes = size_t{64} * 1024;

void Lend(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = new uint8_t[kBufferBytes];
  *size = kBufferBytes;
  *most_records = 0;
}

void Write(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/,
           size_t filled) {
  std::ofstream file(std::getenv("DSV_KERNEL_TRACE"), std::ios::app);
  const auto line = [&](const auto* span, const char* name) {
    file << span->start << ' ' << span->end << ' ' << name << '\n';
  };
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS) {
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      line(reinterpret_cast<const CUpti_ActivityMemcpy6*>(record), "copy");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      line(reinterpret_cast<const CUpti_ActivityMemset4*>(record), "fill");
    } else {
      const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel10*>(record);
      line(kernel, kernel->name);
    }
  }
  delete[] buffer;
}

}  // namespace

extern "C" int InitializeInjection() {
  cuptiActivityRegisterCallbacks(Lend, Write);
  for (const CUpti_ActivityKind kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                        CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET}) {
    cuptiActivityEnable(kind);
  }
  cuptiActivityFlushPeriod(/*time=*/100);
  return 1;
}
