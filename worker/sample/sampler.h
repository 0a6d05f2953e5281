// Generates a video by following the model's flow from noise, with classifier-free guidance.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "common/data/manifest.h"
#include "dsv/v1/checkpoint.pb.h"
#include "worker/engine/rank_model.h"
#include "worker/sample/prompt.h"

namespace dsv::trainer {

struct SamplerOptions {
  v1::SamplesSpec settings;  // After FillSamplerDefaults.
  ClipShape size;
  int64_t text_tokens = 0;  // What captions are padded to.
  uint64_t seed = 0;
  bool dense = false;  // Whatever the model's stage.
};

// The pretrained model's own, or else what suits the job's training. Without a model that
// `encodes_text`, there is no negative prompt. Throws JobError if the model cannot be read.
Recipe RecipeOf(const v1::JobSpec& job, const ModelShape& shape, bool encodes_text);
void FillSamplerDefaults(const Recipe& recipe, v1::SamplesSpec& settings);

// The size that `settings` ask for, or else that of the data's typical clip, in the data's own
// cells. Throws JobError if the model cannot make such a video.
ClipShape VideoSize(const v1::SamplesSpec& settings, const v1::DataSummary& data,
                    const ModelShape& shape);

// Throws JobError unless the prompt's tensors are those that the model takes for such a video.
void CheckPrompt(const Prompt& prompt, const ModelShape& shape, const SamplerOptions& options);

// [channels, frames, height, width] on the CPU, in the data's own space. Every rank calls it alike.
at::Tensor GenerateVideo(RankModel& model, const Mesh& mesh, const Prompt& prompt,
                         const SamplerOptions& options);

}  // namespace dsv::trainer
