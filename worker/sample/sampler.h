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
  v1::SamplesSpec settings;  // FillSamplerDefaults must have completed these.
  ClipShape size;
  int64_t text_tokens = 0;  // The length that captions are padded to.
  uint64_t seed = 0;
  bool dense = false;  // Whether to use dense attention even if training is sparse by now.
};

// Returns the pretrained model's sampling settings, or else settings that suit the job's training.
// Unless the data was prepared with a real text encoder (`encodes_text`), there is no negative
// prompt. Throws JobError if the model cannot be read.
Recipe RecipeOf(const v1::JobSpec& job, const ModelShape& shape, bool encodes_text);
void FillSamplerDefaults(const Recipe& recipe, v1::SamplesSpec& settings);

// Returns the size that `settings` ask for, or else that of the data's typical clip. It is in
// latent positions if the data holds latents. Throws JobError if the model cannot make such a
// video.
ClipShape VideoSize(const v1::SamplesSpec& settings, const v1::DataSummary& data,
                    const ModelShape& shape);

// Throws JobError unless the prompt's tensors suit the model and the requested video size.
void CheckPrompt(const Prompt& prompt, const ModelShape& shape, const SamplerOptions& options);

// Returns [channels, frames, height, width] on the CPU, as latents or pixels like the training
// data. Every rank must call it with the same arguments.
at::Tensor GenerateVideo(RankModel& model, const Mesh& mesh, const Prompt& prompt,
                         const SamplerOptions& options);

}  // namespace dsv::trainer
