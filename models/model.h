// What the engine asks of a transformer. The engine orders the calls, runs self-attention between
// the halves of each block, and decides what is kept and what is recomputed.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "models/derivative.h"
#include "models/layers.h"
#include "models/parameters.h"
#include "models/shape.h"

namespace dsv::model {

// Every clip's length without padding, for each input that is not split over the ranks.
using Lengths = std::map<std::string, std::vector<int64_t>>;

// The length that a batch's global tokens are padded to, given each clip's count. cuDNN takes over
// 0.1 s to plan attention for each new length, so the length is rounded up to keep them few.
int64_t PaddedGlobalTokens(const std::vector<int64_t>& counts);

// A batch of clips, on the model's device. "Tokens" are this rank's part of the video's.
struct Inputs {
  at::Tensor patches;  // [batch, tokens, patch values], ordered (frame, row, column, channel)
  at::Tensor sigma;    // [batch], fp64
  // Shaped like `sigma`: the noise level of the first frame. Undefined if that is `sigma` too.
  at::Tensor first_frame_sigma;
  // The inputs that the family lists. The condition is split into tokens like the patches. The
  // others are [batch, length, width] on every rank, and are padded with zeros.
  std::map<std::string, at::Tensor> named;
  Lengths lengths;
};

// The most tokens of each kind that any rank of a tensor-parallel group holds.
struct PaddedTokens {
  int64_t video = 0;
  int64_t first_frame = 0;
  int64_t global = 0;
};

// Where this rank's tokens lie. It may hold none.
struct Positions {
  at::Tensor rotation;     // Model::Rotation of the video's tokens.
  at::Tensor first_frame;  // int64: which of them are in the first frame.
  // Its part of the global tokens.
  int64_t global_begin = 0;
  int64_t global_end = 0;
  PaddedTokens padded;
};

// What passes from block to block, and what they all read.
struct Activations {
  Tensors streams;  // Each is [batch, its tokens, width].
  Tensors shared;   // Any may be undefined.
};

// The first three are [batch, this rank's video and then global tokens, heads, head_dim].
struct AttentionInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // The block's streams again. Given their gradient from the block's second half, the first
  // half's backward pass adds it at no cost.
  Tensors residuals;
};

class Model {
 public:
  explicit Model(ModelShape shape) : shape_(std::move(shape)) {}
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  const ModelShape& shape() const { return shape_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }

  // For each clip, the number of tokens that follow the video's in self-attention. It is empty if
  // the family has none. Embed pads them to PaddedGlobalTokens, and attention masks the padding.
  virtual std::vector<int64_t> GlobalTokens(const Lengths& /*lengths*/) const { return {}; }
  // The fp64 table for tokens at `positions`, [tokens, 3] frames, rows and columns.
  virtual at::Tensor Rotation(const at::Tensor& positions) const = 0;

  virtual Activations Embed(const Inputs& inputs, const Positions& positions) const = 0;
  virtual AttentionInputs BeforeAttention(int64_t block, const Activations& x,
                                          const Positions& positions) const = 0;
  // The next block's streams, given self-attention's output.
  virtual Tensors AfterAttention(int64_t block, const Activations& x, const at::Tensor& attended,
                                 const Positions& positions, OutputUse use) const = 0;
  // The predicted flow, shaped like the patches.
  virtual at::Tensor Head(const Activations& x, const Positions& positions) const = 0;

 private:
  ModelShape shape_;
  Parameters parameters_;
};

std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options = {});

}  // namespace dsv::model
