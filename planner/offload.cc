#include "planner/offload.h"

#include <algorithm>
#include <cmath>

namespace dsv {

int64_t OffloadedBlocks(const v1::TrainingSpec& spec, int64_t blocks, double block_bytes,
                        double memory_bytes) {
  if (spec.has_offload_blocks()) return std::min<int64_t>(spec.offload_blocks(), blocks);
  if (block_bytes <= 0) return 0;
  // So many stay on the device, and at most so many leave: the host's memory is not boundless.
  const double an_eighth = std::floor(memory_bytes / 8 / block_bytes);
  return static_cast<int64_t>(std::clamp(static_cast<double>(blocks) - an_eighth, 0.0, an_eighth));
}

}  // namespace dsv
