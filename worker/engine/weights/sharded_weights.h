// Fully sharded data parallelism (FSDP) for the model's weights and gradients. The ranks (training
// processes) of each `Mesh::weights` group together hold one copy of the model. The groups' copies
// are identical and are called replicas, as in PyTorch's hybrid sharding (HSDP).
//
// A transformer block's parameters are packed into a few flat buffers, and each rank holds a shard
// of each buffer. Only the running block and the next block are unsharded (all-gathered, in the
// dtype that the model computes in). A block's gradient is reduce-scattered during the next block's
// backward pass. In a step's last micro-batch, the gradient is also all-reduced over the replicas.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "attention/exchange/process_group.h"
#include "models/parameters.h"
#include "worker/engine/mesh.h"
#include "worker/engine/weights/flat_layout.h"
#include "worker/engine/weights/frozen_part.h"
#include "worker/engine/weights/weight_source.h"

namespace dsv::trainer {

// Which parameters are trained: all, only the LoRA adapters, or none.
enum class Trained { kAll, kAdapters, kNone };

enum class Direction { kForward, kBackward };

struct WeightStorage {
  // Whether the blocks' frozen matrices are stored in FP8.
  bool fp8 = false;
  bool fp8_products = false;  // Whether training runs the blocks' matmuls in FP8.
  // Blocks with this index or higher keep their frozen matrices in host memory between uses.
  int64_t first_streamed_block = std::numeric_limits<int64_t>::max();
  // The number of blocks, counted from the first, that keep an unsharded gradient between
  // micro-batches and reduce-scatter it only once per step. This trades memory for communication.
  int64_t accumulated_blocks = 0;
};

// A pass processes one micro-batch. Call BeginPass, then EnterBlock for each block in order, then
// (if training) EnterBlock for each block in reverse, and then EndPass. All ranks must make the
// same calls, except that different replicas may run different numbers of passes.
class ShardedWeights {
 public:
  // `parameters` must outlive this object. Call Load before the first pass.
  ShardedWeights(model::Parameters& parameters, Trained trained, WeightStorage storage,
                 const at::TensorOptions& compute, const Mesh& mesh);

  // Reads this rank's shard of every weight. Frozen matrices that belong in host memory are moved
  // there as soon as they are read, so the whole model need not fit on the device.
  void Load(const WeightSource& source);

  // Starts an optimiser step of `passes` training passes (at least 1). TakeGradients ends the step.
  void BeginStep(int64_t passes);
  void BeginPass(bool training);
  // Reshards the previous block's weights and gradients, and unshards the weights of `block`.
  void EnterBlock(int64_t block, Direction direction);
  void EndPass();

  // Returns this rank's shards of the trainable weights. These master copies are in fp32 or fp64.
  std::vector<at::Tensor> Masters() const;
  // Returns the gradients of Masters(), summed over all ranks and all of the step's passes.
  std::vector<at::Tensor> TakeGradients();
  // The bytes that this rank has sent since BeginStep, assuming ring collectives.
  int64_t bytes_sent() const { return bytes_sent_; }

  // `buffers` is optimiser state, such as an AdamW moment, with one tensor per tensor of Masters().
  // Fill loads `buffers` from `source`, and CopyOut copies `buffers` to the host for a checkpoint.
  void Fill(const std::vector<at::Tensor>& buffers, const WeightSource& source) const;
  std::vector<Slice> CopyOut(const std::vector<at::Tensor>& buffers) const;

 private:
  // One flat buffer. It holds the parameters of one block that have the same ParameterKind and the
  // same tensor-parallel split.
  struct Group {
    bool sharded() const { return layout.ranks().size() > 1; }

    FlatLayout layout;
    int64_t block = 0;
    bool trained = false;
    at::ScalarType used_as = at::kFloat;
    // Whether the buffer holds a block's frozen matrices, which may be kept in FP8 or on the host.
    bool matrices = false;
    at::Tensor part;  // This rank's shard of the buffer, if `trained` is true.
    std::optional<FrozenPart> frozen;
    at::Tensor part_gradient;
    at::Tensor whole;
    // The unsharded gradient, which exists during the block's backward pass. It is also kept
    // between micro-batches if the block is among the `accumulated_blocks` or if !sharded().
    at::Tensor whole_gradient;
    bool takes_gradient = false;
    at::Tensor sent;  // The all-gather's input, kept alive until the all-gather ends.
    attention::Pending gathering;
  };
  struct Reduction {
    Group* group;
    at::Tensor whole;
    at::Tensor part;
    attention::Pending pending;
  };

  void Gather(Group& group);
  void Unshard(int64_t block, bool with_gradients);
  void Reshard(int64_t block);
  void Reduce(Group& group);
  void FinishReductions();
  void AddToShard(Group& group, const at::Tensor& gradient);

  attention::ProcessGroup replicas_;
  WeightStorage storage_;
  at::Device device_;
  std::vector<Group> groups_;
  std::vector<model::Parameter*> in_fp8_;
  std::optional<int64_t> current_block_;
  int64_t passes_left_ = 0;  // The step's training passes that have not yet begun.
  std::vector<Reduction> reductions_;
  std::vector<attention::Pending> replica_sums_;
  int64_t bytes_sent_ = 0;
};

}  // namespace dsv::trainer
