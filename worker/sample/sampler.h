// Generates a video by following the model's flow from noise, with Euler steps.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "common/manifest.h"
#include "worker/engine/rank_model.h"

namespace dsv::trainer {

struct SamplerOptions {
  ClipShape size;
  int steps = 30;
  double guidance = 1;
  double timestep_shift = 1;
  uint64_t seed = 0;
};

// Both are [text tokens, text width].
struct Prompt {
  at::Tensor text;
  at::Tensor empty_text;
};

// [channels, frames, height, width] on the CPU, in the data's own space. Every rank calls it alike.
at::Tensor GenerateVideo(RankModel& model, const Ranks& ranks, const Prompt& prompt,
                         const SamplerOptions& options);

}  // namespace dsv::trainer
