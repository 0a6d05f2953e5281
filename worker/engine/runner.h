// Runs a model's forward and backward passes, with activation checkpointing, on the tokens that
// this rank (training process) owns.
//
// Each transformer block has two halves, before and after self-attention, and each half gets a
// separate autograd graph. The runner calls self-attention between the halves, so the backward pass
// can recompute a block without running attention again. The runner also tells ShardedWeights
// (FSDP) which block runs next. The calling thread issues all collectives, in a fixed order.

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

// Describes a micro-batch's tokens, and says which tokens this rank owns.
struct Placement {
  attention::Sequence sequence;
  attention::TokenRange video_tokens;
  model::Positions positions;
};

// All ranks must make the same sequence of Predict, Forward and Backward calls, except that a rank
// with no clip to process calls Idle instead.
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
  // Returns the Placement for clips whose size in tokens is `grid`, with noise levels `sigmas`.
  Placement Place(const sparsity::TokenGrid& grid, const model::Lengths& lengths,
                  std::vector<double> sigmas);

  // The keys that sparse attention selected in one forward pass, with one entry per block.
  using Selections = std::vector<std::shared_ptr<const attention::KeptAttention>>;

  // Returns the model's prediction, shaped like `inputs.patches`, without recording gradients. If
  // two calls get the same `selections`, the first call stores its selected keys there and the
  // second call reuses those keys. Classifier-free guidance needs this: it subtracts two
  // predictions, and selecting different keys would add error to the difference.
  at::Tensor Predict(const model::Inputs& inputs, const Placement& placement,
                     const attention::CallOptions& call = {}, Selections* selections = nullptr);

  // Like Predict, but saves what Backward needs. A call of Backward must follow.
  at::Tensor Forward(const model::Inputs& inputs, const Placement& placement,
                     const planner::MemoryPlan& plan, const attention::CallOptions& call = {});
  // Accumulates the parameters' gradients. `loss` must be a scalar computed from Forward's result.
  void Backward(const at::Tensor& loss);

  // Call this when this rank's data-parallel group has no clip to process: in place of Forward and
  // Backward if `training` is true, and otherwise in place of Predict. Idle joins FSDP's
  // collectives if other groups need this rank's shard of the weights. It also calls `on_block` for
  // each block, so that the rank is not reported as hung.
  void Idle(bool training);

 private:
  struct BlockTape {
    model::Tensors inputs;
    attention::AttentionRecord attention;
    // The next three members hold the block's autograd graphs, unless the block will be recomputed.
    model::AttentionInputs projected;
    at::Tensor attended;
    model::Tensors outputs;
    // Holds `inputs` and attention's output while they are offloaded to host memory.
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
  bool serves_weights_;
  at::TensorOptions compute_;
  std::function<void()> on_block_;
  Selections* selections_ = nullptr;  // The `selections` of the Predict call in progress, if any.
  // A cache of rotary position embedding (RoPE) tables, keyed by the clip's size and by the token
  // ranges that the ranks of the tensor-parallel group own.
  std::map<std::pair<sparsity::TokenGrid, std::vector<attention::TokenRange>>, model::Positions>
      positions_;

  // The members below store the state that Forward leaves for Backward.
  Placement placement_;
  model::Activations embedded_;  // The embedding layers' outputs.
  // Detached copies of the tensors that every block reads, such as the text embedding. Gradients
  // from all blocks accumulate in the copies, so the embedding layers need only one backward pass.
  model::Tensors shared_;
  std::vector<BlockTape> tapes_;
  model::Tensors head_inputs_;
};

}  // namespace dsv::trainer
