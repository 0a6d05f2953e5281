// Turns samples into flow-matching inputs and targets.

#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <string>

#include "attention/sparsity/token_order.h"
#include "common/manifest.h"
#include "models/presets.h"
#include "worker/data/patches.h"
#include "worker/data/sample_order.h"

namespace dsv::trainer {

// Whole clips on the CPU, pinned if they are bound for a GPU. Tokens come first, so that any
// rank's part is one contiguous copy. The tensors are undefined for an empty micro-batch.
struct Batch {
  sparsity::TokenGrid grid;
  at::Tensor input;   // [tokens, batch, patch values]: (1 - sigma) clip + sigma noise
  at::Tensor target;  // The same shape, in fp32 or fp64: noise - clip
  at::Tensor text;    // [batch, text tokens, text width]
  at::Tensor sigma;   // [batch], fp64

  bool empty() const { return !input.defined(); }
};

// A caption's embedding from a safetensors file, padded with zeros to [tokens, width].
at::Tensor ReadText(const std::filesystem::path& file, int64_t tokens, int64_t width,
                    const std::string& name = "text");

// Not thread-safe: give each thread a copy.
class ClipLoader {
 public:
  // `manifest` must outlive it. `compute` is the model's device and type.
  ClipLoader(std::filesystem::path folder, const Manifest& manifest, const ModelShape& model,
             const at::TensorOptions& compute);

  // Throws JobError if a file is not what the manifest says.
  Batch Load(const MicroBatch& samples);

 private:
  at::Tensor ReadVideo(const ManifestClip& clip) const;
  at::Tensor ForUpload(const at::Tensor& tensor, at::ScalarType dtype) const;

  std::filesystem::path folder_;
  const Manifest* manifest_;
  Patcher patcher_;
  at::TensorOptions compute_;
};

}  // namespace dsv::trainer
