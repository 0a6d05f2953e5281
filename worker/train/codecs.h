// The text encoder and the video decoder, which live in Python. Faults throw JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "worker/train/sampler.h"

namespace dsv::train {

// Writes the prompts' embeddings to the safetensors `file`, with the data's own encoder.
void EncodePrompts(const v1::DataSummary& data, const std::vector<std::string>& prompts,
                   const std::filesystem::path& file);

// Prompt number `index` of such a file.
Prompt ReadPrompt(const v1::DataSummary& data, int64_t text_width,
                  const std::filesystem::path& file, size_t index);

// Writes an mp4 of `video`, with the prepared clip `beside` to its right. If decoding fails, the
// undecoded video stays next to where it would have been.
void WriteVideo(const v1::DataSummary& data, const at::Tensor& video,
                const std::filesystem::path& file,
                const std::optional<std::filesystem::path>& beside = std::nullopt);

}  // namespace dsv::train
