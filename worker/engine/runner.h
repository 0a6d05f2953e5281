// Takes a rank's tokens through a model, forward and backward.
//
// Autograd sees half a block at a time. Between the halves the runner itself calls self-attention
// and the weight store, so a block can be recomputed without its attention. Every collective comes
// from the calling thread in a fixed order, even those of split layers within a half.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "attention/sparsity/selecting/token_order.h"
#include "models/model.h"
#include "planner/sizing/memory_model.h"
#include "worker/engine/job_attention.h"
#include "worker/engine/mesh.h"
#include "worker/engine/offloaded.h"

namespace dsv::trainer {

// How a batch of clips lies on this rank.
struct Placement {
  attention::Sequence sequence;
  attention::TokenRange video_tokens;
  model::Positions positions;
};

// Every rank of the job makes the same number of passes, of the same kinds.
class Runner {
 public:
  // The first three must outlive it. `on_block` is called as each block is entered.
  Runner(const model::Model& model, model::WeightStore& weights, JobAttention& attention,
         const Mesh& mesh, const at::TensorOptions& compute, std::function<void()> on_block);

  // This rank's part of the video. Any thread may ask.
  attention::TokenRange VideoTokens(const sparsity::TokenGrid& grid,
                                    const model::Lengths& lengths) const;
  Placement Place(const sparsity::TokenGrid& grid, const model::Lengths& lengths,
                  std::vector<double> sigmas);

  // The predicted flow, shaped like the patches.
  at::Tensor Predict(const model::Inputs& inputs, const Placement& placement,
                     const attention::CallOptions& call = {});

  // The same, to be followed by Backward.
  at::Tensor Forward(const model::Inputs& inputs, const Placement& placement,
                     const planner::MemoryPlan& plan);
  // Adds to the parameters' gradients; `loss` is a scalar computed from Forward's result.
  void Backward(const at::Tensor& loss);

  // A pass for a group that has no clip. It serves its share of the weights if other groups need
  // that, and calls `on_block` in any case, so that a rank which waits never seems to be behind.
  void Idle(bool training);

 private:
  struct BlockTape {
    model::Tensors inputs;
    attention::AttentionRecord attention;
    // The graphs of the two halves, if they are at hand.
    model::AttentionInputs projected;
    at::Tensor attended;
    model::Tensors outputs;
    // Stands in for `inputs`, `attended` and the attention's output.
    std::optional<Offloaded> offloaded;

    void Offload();
    void Reload();
  };

  at::Tensor Run(const model::Inputs& inputs, const Placement& placement,
                 const planner::MemoryPlan& plan, const attention::CallOptions& call);
  model::Tensors BlockForward(int64_t index, const model::Tensors& streams, bool keep,
                              const attention::CallOptions& call);
  model::Tensors BlockBackward(int64_t index, BlockTape tape, model::Tensors gradients);
  void Enter(int64_t block, model::Direction direction);

  const model::Model& model_;
  model::WeightStore& weights_;
  JobAttention& attention_;
  std::vector<int> tensor_peers_;  // Its tensor-parallel group, as ranks of the context.
  bool serves_weights_;
  at::TensorOptions compute_;
  std::function<void()> on_block_;
  // By the grid, and the part of it that each of those holds.
  std::map<std::pair<sparsity::TokenGrid, std::vector<attention::TokenRange>>, model::Positions>
      positions_;

  // Held from Forward to Backward.
  Placement placement_;
  model::Activations embedded_;  // Those that lead back to parameters that learn.
  // Many graphs read what blocks share, so their gradients collect in leaves and go back once.
  model::Tensors shared_;
  std::vector<BlockTape> tapes_;
  model::Tensors head_inputs_;
};

}  // namespace dsv::trainer
