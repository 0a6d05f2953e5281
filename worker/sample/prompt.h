// The encoded text and images from which a video is generated. Errors throw JobError.

#pragma once

#include <filesystem>

#include "dsv/v1/job_spec.pb.h"
#include "models/family.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

// The name of an image's latent, [channels, 1, height, width], for a model that takes it as a first
// frame without noise.
inline constexpr char kFirstFrame[] = "first_frame";

// Each map holds CPU tensors under the names of the model's inputs.
struct Prompt {
  TensorMap caption;
  TensorMap negative;
  TensorMap image;  // Empty for text to video.
};

// Reads prompt number `index` from a file that `python -m dsv.encode_prompts` wrote.
Prompt ReadPrompt(const std::filesystem::path& file, size_t index);
// Returns a prepared clip's caption as the prompt, and the empty caption as the negative prompt.
Prompt StoredPrompt(const std::filesystem::path& clip, const std::filesystem::path& empty_text);

// Whether sampling needs a starting image, even if the user named none.
bool NeedsImage(const v1::JobSpec& job, const ModelShape& shape);
// Gives the prompt a prepared clip's first frame, if the job needs one.
void TakeImageOfClip(const std::filesystem::path& clip, const v1::JobSpec& job,
                     const ModelShape& shape, Prompt& prompt);

// Refuses `samples.images` for a model that has not learnt to use them.
void CheckTakesImages(const v1::JobSpec& job, const ModelShape& shape, const Recipe& recipe);

}  // namespace dsv::trainer
