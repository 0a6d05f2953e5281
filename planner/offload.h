// How much of what recomputed blocks keep waits in host memory. The trainer and the memory model
// share the rule.

#pragma once

#include <cstdint>

#include "dsv/v1/training_spec.pb.h"

namespace dsv {

// Of `blocks` blocks that each keep `block_bytes`, on a GPU of `memory_bytes`; that is 0 for a CPU.
int64_t OffloadedBlocks(const v1::TrainingSpec& spec, int64_t blocks, double block_bytes,
                        double memory_bytes);

}  // namespace dsv
