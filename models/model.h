// The interface between a transformer and trainer::Runner. A block has two halves, before and after
// its self-attention. The runner calls them in order, runs self-attention between them, and decides
// which activations to save and which to recompute.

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

// Maps the name of an input that is not split over the ranks, such as the text, to each clip's
// length without padding.
using Lengths = std::map<std::string, std::vector<int64_t>>;

// Global tokens are the text and image tokens that join the video's in self-attention. This returns
// the length that they are padded to, given each clip's count. cuDNN takes over 0.1 s to plan
// attention for each new length, so the length is rounded up to keep them few.
int64_t PaddedGlobalTokens(const std::vector<int64_t>& counts);

// A batch of clips, on the model's device. "Tokens" are this rank's part of the video's.
struct Inputs {
  at::Tensor patches;  // [batch, tokens, patch values], ordered (frame, row, column, channel)
  at::Tensor sigma;    // [batch], fp64
  // The first frame's noise level, shaped like `sigma`. It is undefined if it equals `sigma`.
  at::Tensor first_frame_sigma;
  // The inputs that Family::Inputs lists. The condition (an image-to-video model's given frames) is
  // split into tokens like `patches`. The others are [batch, length, width] on every rank, and are
  // padded with zeros.
  std::map<std::string, at::Tensor> named;
  Lengths lengths;
};

// The most tokens of each kind that any rank of a tensor-parallel group holds.
struct PaddedTokens {
  int64_t video = 0;
  int64_t first_frame = 0;
  int64_t global = 0;
};

// The positions of this rank's tokens. A rank may hold no tokens.
struct Positions {
  at::Tensor rotation;     // Model::Rotation of the video's tokens.
  at::Tensor first_frame;  // The int64 indices of the tokens in the first frame.
  // The range of the global tokens that this rank holds.
  int64_t global_begin = 0;
  int64_t global_end = 0;
  PaddedTokens padded;
};

// Each block transforms the `streams`, such as the video's tokens. All blocks read the same
// `shared` tensors, such as the timestep's embedding.
struct Activations {
  Tensors streams;  // Each is [batch, its tokens, width].
  Tensors shared;   // Any may be undefined.
};

// Q, K and V are [batch, tokens, heads, head_dim]: this rank's video tokens, then its global ones.
struct AttentionInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // Aliases of the block's input streams. The runner passes the residual connection's gradient back
  // through these, so that the norm's backward kernel adds it without a pass of its own.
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
  // Returns the fp64 RoPE table for tokens at `positions`, [tokens, 3] frames, rows and columns.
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

std::unique_ptr<Model> MakeWan(const ModelShape& shape, const BlockOptions& options);
std::unique_ptr<Model> MakeHunyuanVideo(const ModelShape& shape, const BlockOptions& options);
// Makes the model of the shape's family.
std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options = {});

}  // namespace dsv::model
