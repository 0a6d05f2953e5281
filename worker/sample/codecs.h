// Runs the text and image encoders and the video decoder, in Python. Errors throw JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/data/manifest.h"
#include "common/system/subprocess.h"
#include "dsv/v1/checkpoint.pb.h"

namespace dsv::trainer {

struct DecodeOptions {
  // The GPU memory that the decoder may take while a job trains. By default it takes all that is
  // free.
  std::optional<double> spare_bytes;
  // A prepared clip to show to the right of the sample.
  std::optional<std::filesystem::path> beside;
};

// The codecs of the model that `data` was prepared with. They run on `device`, in the memory that
// this process is not using.
class Codecs {
 public:
  Codecs(v1::DataSummary data, at::Device device) : data_(std::move(data)), device_(device) {}

  // Encodes `prompts`, and the negative prompt and images in `settings`, for videos of `size`.
  // ReadPrompt reads the resulting file. `on_wait` is called every second.
  void EncodePrompts(const std::vector<std::string>& prompts, const v1::SamplesSpec& settings,
                     const ClipShape& size, const std::filesystem::path& file,
                     const std::function<void()>& on_wait) const;

  // Starts one process that writes each of the mp4 `files` in turn, from its UndecodedFile.
  std::unique_ptr<Subprocess> StartDecoding(const std::vector<std::filesystem::path>& files,
                                            const DecodeOptions& options) const;
  // Decodes `video` into an mp4 file. If that fails, its UndecodedFile is left behind.
  void WriteVideo(const at::Tensor& video, const std::filesystem::path& file,
                  const DecodeOptions& options) const;

 private:
  SpawnOptions Command(const std::string& module, std::vector<std::string> arguments,
                       at::Device device) const;

  v1::DataSummary data_;
  at::Device device_;
};

// Returns the file that holds a sample's latents until they are decoded into `mp4`.
std::filesystem::path UndecodedFile(const std::filesystem::path& mp4);
void WriteUndecoded(const at::Tensor& video, const std::filesystem::path& file);

// Whether DSV generated `file`, decoded or not.
bool IsSample(const std::filesystem::path& file);

}  // namespace dsv::trainer
