#pragma once

#include <cstdint>

#include "common/model_presets.h"
#include "dsv/v1/training_spec.pb.h"

namespace dsv::train {

// One micro-batch on one rank.
struct PassSize {
  int64_t clips = 1;
  int64_t local_tokens = 0;  // Of each clip.
  int64_t tokens = 0;
  int64_t element_bytes = 2;
};

// How many blocks keep their activations, when `free_bytes` are left beside the training state.
int64_t KeptBlocks(v1::Recompute policy, const ModelShape& shape, const PassSize& pass,
                   int64_t free_bytes);

}  // namespace dsv::train
