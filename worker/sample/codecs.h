// The text encoder and the video decoder, which live in Python. Faults throw JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "worker/sample/sampler.h"

namespace dsv::trainer {

// Those that made `data`. They run on `device`, in the memory that this process is not using.
class Codecs {
 public:
  Codecs(v1::DataSummary data, at::Device device) : data_(std::move(data)), device_(device) {}

  // Writes the prompts' embeddings to the safetensors `file`.
  void EncodePrompts(const std::vector<std::string>& prompts,
                     const std::filesystem::path& file) const;
  // Prompt number `index` of such a file.
  Prompt ReadPrompt(const std::filesystem::path& file, size_t index, int64_t text_width) const;

  // Writes an mp4 of `video`, with the prepared clip `beside` to its right. If decoding fails, the
  // undecoded video stays next to where it would have been.
  void WriteVideo(const at::Tensor& video, const std::filesystem::path& file,
                  const std::optional<std::filesystem::path>& beside = std::nullopt) const;

 private:
  void RunHelper(const std::string& module, std::vector<std::string> arguments) const;

  v1::DataSummary data_;
  at::Device device_;
};

}  // namespace dsv::trainer
