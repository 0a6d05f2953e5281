// Turns samples into flow-matching inputs and targets.

#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "attention/sparsity/token_order.h"
#include "attention/sparsity/token_range.h"
#include "common/job_data.h"
#include "models/presets.h"
#include "worker/data/patches.h"
#include "worker/data/sample_order.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

// This rank's tokens of some clips, on the CPU, and pinned if they are bound for a GPU. The tensors
// are undefined for an empty micro-batch.
struct Batch {
  sparsity::TokenGrid grid;  // Of a whole clip.
  at::Tensor input;          // [tokens, batch, patch values]: (1 - sigma) clip + sigma noise
  at::Tensor target;         // The same shape, in fp32 or fp64: noise - clip
  at::Tensor loss_weight;    // Like the target, from 0 to 1; undefined if no clip has a mask.
  at::Tensor text;           // [batch, text tokens, text width]
  at::Tensor sigma;          // [batch], fp64
  // The manifest's further tensors. One that has the video's frames, height and width comes as
  // tokens, like `input`. The others are stacked whole, a caption's padded to the longest.
  TensorMap extras;
  // For "text" and each caption tensor, every clip's rows before padding.
  std::map<std::string, std::vector<int64_t>> lengths;

  bool empty() const { return !input.defined(); }
};

// A caption's embedding from a safetensors file, padded with zeros to [tokens, width].
at::Tensor ReadText(const std::filesystem::path& file, int64_t tokens, int64_t width,
                    const std::string& name = "text");

// Not thread-safe: give each thread a copy.
class ClipLoader {
 public:
  // This rank's part of a clip of that many tokens. It is called on the loader's thread.
  using LocalTokens = std::function<sparsity::TokenRange(int64_t tokens)>;

  // `data` must outlive it. `compute` is the model's device and type.
  ClipLoader(const JobData& data, const ModelShape& model, const at::TensorOptions& compute,
             LocalTokens local_tokens);

  // Reads only the frames and rows that this rank's tokens lie in. Throws JobError if a file is not
  // what the manifest says.
  Batch Load(const MicroBatch& samples);

 private:
  using Files = std::vector<SafetensorsFile>;

  at::Tensor ReadTokens(const SafetensorsFile& file, const std::string& name,
                        const TokenShare& share) const;
  at::Tensor ReadLossWeights(const Files& files, const ClipShape& shape,
                             const TokenShare& share) const;
  void AddClipTensors(const Files& files, const ClipShape& shape, const TokenShare& share,
                      Batch& batch) const;
  void AddCaptions(const MicroBatch& samples, const Files& files, Batch& batch) const;
  at::Tensor ForUpload(const at::Tensor& tensor, at::ScalarType dtype) const;

  const JobData* data_;
  Patcher patcher_;
  at::TensorOptions compute_;
  LocalTokens local_tokens_;
};

}  // namespace dsv::trainer
