// Takes a rank's tokens through the model, forward and backward.
//
// Autograd sees half a block at a time. Between the halves the runner itself calls self-attention
// and the weight store, so every collective comes from the calling thread in a fixed order, and a
// block can be recomputed without its attention.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "attention/sparsity/token_order.h"
#include "models/wan/model.h"
#include "worker/engine/job_attention.h"
#include "worker/engine/offloaded.h"

namespace dsv::trainer {

// On the model's device.
struct ModelInputs {
  sparsity::TokenGrid grid;
  at::Tensor patches;  // [batch, the attention's LocalTokens, patch values]
  at::Tensor text;     // [batch, text tokens, text width]
  at::Tensor sigma;    // [batch], fp64
};

// What blocks hold for the backward pass. By default each keeps its input and its attention's
// record, and recomputes the rest.
struct ActivationCheckpointing {
  // So many of the last keep all their activations.
  int64_t kept_blocks = 0;
  // So many of the first, among the others, leave their input and attention's output on the host.
  int64_t offloaded_blocks = 0;
};

// Every rank of the job makes the same number of passes, of the same kinds.
class Runner {
 public:
  // All three must outlive it. `on_block` is called as each block is entered.
  Runner(const model::Wan& model, model::WeightStore& weights, JobAttention& attention,
         std::function<void()> on_block);

  // The predicted flow, shaped like the patches.
  at::Tensor Predict(const ModelInputs& inputs);

  // The same, to be followed by Backward.
  at::Tensor Forward(const ModelInputs& inputs, ActivationCheckpointing checkpointing);
  // Adds to the parameters' gradients; `loss` is a scalar computed from Forward's result.
  void Backward(const at::Tensor& loss);

  // A pass for a group that has no clip, and only serves its share of the weights.
  void Idle(bool training);

 private:
  struct BlockTape {
    at::Tensor input;
    model::TextMemory text;
    attention::AttentionRecord attention;
    // The graphs of the two halves, if they are at hand.
    model::AttentionInputs projected;
    at::Tensor attended;
    at::Tensor output;
    // Stands in for `input`, `attended` and the attention's output.
    std::optional<Offloaded> offloaded;

    void Offload();
    void Reload();
  };

  at::Tensor Run(const ModelInputs& inputs, ActivationCheckpointing checkpointing);
  at::Tensor BlockForward(int64_t index, const at::Tensor& x, const sparsity::TokenGrid& grid,
                          bool keep);
  at::Tensor BlockBackward(int64_t index, BlockTape tape, at::Tensor gradient);
  at::Tensor Cut(const at::Tensor& embedding);
  const at::Tensor& LocalRotation(const ModelInputs& inputs);
  void Enter(int64_t block, model::Direction direction);

  const model::Wan& model_;
  model::WeightStore& weights_;
  JobAttention& attention_;
  std::function<void()> on_block_;
  std::map<std::pair<sparsity::TokenGrid, attention::TokenRange>, at::Tensor> rotations_;

  // Held from Forward to Backward.
  model::Conditioning conditioning_;
  std::vector<std::pair<at::Tensor, at::Tensor>> cuts_;  // Embeddings, and the leaves for them.
  at::Tensor embedded_patches_;
  std::vector<BlockTape> tapes_;
  at::Tensor head_input_;
};

}  // namespace dsv::trainer
