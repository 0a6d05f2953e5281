#pragma once

#include <cstdint>

#include "dsv/v1/training_spec.pb.h"
#include "models/presets.h"
#include "worker/engine/runner.h"

namespace dsv::trainer {

// One micro-batch on one rank.
struct PassSize {
  int64_t clips = 1;
  int64_t local_tokens = 0;  // Of each clip.
  int64_t tokens = 0;
  int64_t element_bytes = 2;
};

struct DeviceRoom {
  int64_t free_bytes = 0;   // Beside the training state.
  int64_t total_bytes = 0;  // 0 on the CPU.
};

ActivationCheckpointing ChooseCheckpointing(const v1::TrainingSpec& spec, const ModelShape& shape,
                                            const PassSize& pass, DeviceRoom room);

}  // namespace dsv::trainer
