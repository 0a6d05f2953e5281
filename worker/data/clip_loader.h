
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "attention/sparsity/selecting/token_order.h"
#include "attention/sparsity/token_range.h"
#include "common/data/job_data.h"
#include "models/presets.h"
#include "worker/data/patches.h"
#include "worker/data/sample_order.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

// This rank's tokens of one micro-batch, in CPU memory that is pinned if the model is on a GPU. The
// tensors are undefined for an empty micro-batch.
struct Batch {
  MicroBatch samples;
  sparsity::TokenGrid grid;  // The size of a whole clip, in tokens.
  at::Tensor video;          // [tokens, batch, patch values], in fp32 or fp64
  at::Tensor noise;          // Shaped like `video`.
  // It is shaped like `video`, with values from 0 to 1, and is undefined if no clip has a mask.
  at::Tensor loss_weight;
  // The clip's other tensors that have the video's size, cut into tokens as the video is.
  TensorMap token_tensors;
  // The text and the remaining tensors, which every rank gets whole. Captions are padded with
  // zeros.
  TensorMap whole_tensors;
  // For each of `whole_tensors`, every clip's length before padding.
  std::map<std::string, std::vector<int64_t>> lengths;

  bool empty() const { return samples.empty(); }
};

// Not thread-safe: give each thread a copy.
class ClipLoader {
 public:
  // Returns the range of a batch's video tokens that this rank owns. It may read only the batch's
  // samples, grid and lengths, and is called on the loader's thread.
  using LocalTokens = std::function<sparsity::TokenRange(const Batch& batch)>;

  // `data` must outlive the loader. `compute` is the model's device and dtype.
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
  void AddWholeTensors(const Files& files, const ClipShape& shape, Batch& batch) const;
  void AddTokenTensors(const Files& files, const ClipShape& shape, const TokenShare& share,
                       Batch& batch) const;
  void AddCaptions(const MicroBatch& samples, const Files& files, Batch& batch) const;
  at::Tensor ForUpload(const at::Tensor& tensor, at::ScalarType dtype) const;

  const JobData* data_;
  Patcher patcher_;
  at::TensorOptions compute_;
  LocalTokens local_tokens_;
};

}  // namespace dsv::trainer
