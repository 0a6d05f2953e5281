// Runs a model's forward and backward passes, with activation checkpointing, on the tokens that
// this rank (training process) owns.
//
// Each transformer block has two halves, one before its self-attention and one after, and each half
// gets its own autograd graph. The runner calls self-attention between them, so the backward pass
// can recompute a block without running its attention again. The runner also tells FSDP which block
// is next. All collectives are issued from the calling thread, in a fixed order.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "attention/sparsity/selecting/token_order.h"
#include "models/model.h"
#include "planner/sizing/memory_model.h"
#include "worker/engine/job_attention.h"
#include "worker/engine/mesh.h"
#include "worker/engine/offloaded.h"
#include "worker/engine/weights/sharded_weights.h"

namespace dsv::trainer {

// Describes a micro-batch's tokens, and which of them this rank owns.
struct Placement {
  attention::Sequence sequence;
  attention::TokenRange video_tokens;
  model::Positions positions;
};

// Every rank must call Predict, Forward and Backward in the same order, or call Idle instead.
class Runner {
 public:
  // `model`, `weights` and `attention` must outlive the runner. `on_block` is called at the start
  // of each block.
  Runner(const model::Model& model, ShardedWeights& weights, JobAttention& attention,
         const Mesh& mesh, const at::TensorOptions& compute, std::function<void()> on_block);

  // Returns the range of a clip's video tokens that this rank owns under context parallelism.
  // `lengths` gives the token counts of the captions and other inputs. This method is thread-safe.
  attention::TokenRange VideoTokens(const sparsity::TokenGrid& grid,
                                    const model::Lengths& lengths) const;
  // Returns the Placement for clips of size `grid`. `sigmas` gives each clip's noise level.
  Placement Place(const sparsity::TokenGrid& grid, const model::Lengths& lengths,
                  std::vector<double> sigmas);

  // For each block, the keys that its sparse attention chose to attend to in one pass.
  using Selections = std::vector<std::shared_ptr<const attention::KeptAttention>>;

  // Returns the model's prediction, shaped like `inputs.patches`, without recording gradients. If
  // two calls get the same `selections`, the first fills it in and the second attends to the same
  // keys. Classifier-free guidance needs this, because it subtracts the two predictions.
  at::Tensor Predict(const model::Inputs& inputs, const Placement& placement,
                     const attention::CallOptions& call = {}, Selections* selections = nullptr);

  // Like Predict, but saves what Backward needs. A call of Backward must follow.
  at::Tensor Forward(const model::Inputs& inputs, const Placement& placement,
                     const planner::MemoryPlan& plan, const attention::CallOptions& call = {});
  // Accumulates the parameters' gradients. `loss` must be a scalar computed from Forward's result.
  void Backward(const at::Tensor& loss);

  // Call this when this rank's data-parallel group has no clip. It stands in for Forward and
  // Backward if `training` is true, and otherwise for Predict. It joins FSDP's collectives if other
  // groups need this rank's shard, and it calls `on_block` as usual, so that the rank is not
  // reported as hung.
  void Idle(bool training);

 private:
  // What one block's forward pass saves for its backward pass.
  struct BlockTape {
    model::Tensors inputs;
    attention::AttentionRecord attention;
    // These hold the two halves' autograd graphs, unless the block is to be recomputed.
    model::AttentionInputs projected;
    at::Tensor attended;
    model::Tensors outputs;
    // While the block is offloaded, this holds `inputs` and attention's output in host memory.
    std::optional<Offloaded> offloaded;

    void Offload();
    void Reload();
  };

  at::Tensor Run(const model::Inputs& inputs, const Placement& placement,
                 const planner::MemoryPlan& plan, const attention::CallOptions& call);
  model::Tensors BlockForward(int64_t index, const model::Tensors& streams, bool keep,
                              attention::CallOptions call);
  model::Tensors BlockBackward(int64_t index, BlockTape tape, model::Tensors gradients);
  void Enter(int64_t block, Direction direction);

  const model::Model& model_;
  ShardedWeights& weights_;
  JobAttention& attention_;
  // The ranks of this rank's tensor-parallel group, numbered within the context-parallel group.
  std::vector<int> tensor_peers_;
  // Whether other data-parallel groups gather weights from this rank.
  bool serves_weights_;
  at::TensorOptions compute_;
  std::function<void()> on_block_;
  Selections* selections_ = nullptr;  // The argument of the Predict call that is running, if any.
  // A cache of RoPE tables. Its key is the clip's size, and the range of tokens that each rank of
  // the tensor-parallel group owns.
  std::map<std::pair<sparsity::TokenGrid, std::vector<attention::TokenRange>>, model::Positions>
      positions_;

  // The members below are held from Forward to Backward.
  Placement placement_;
  model::Activations embedded_;  // The embedding layers' outputs, kept for their backward pass.
  // Detached copies of the tensors that every block reads, such as the text embedding. All blocks'
  // gradients accumulate here, so the embedding layers need only one backward pass.
  model::Tensors shared_;
  std::vector<BlockTape> tapes_;
  model::Tensors head_inputs_;
};

}  // namespace dsv::trainer
