// The model's weights and gradients, of which each of a mesh's `weights` groups holds a copy.
//
// A block's parameters lie in a few flat buffers, of which each rank holds a shard. A whole buffer
// exists, in the compute type, only for the block that is running and the one that is next; its
// gradient is reduced while the block before it runs. With one shard, all that is left is the cast.
// In a step's last pass each shard's gradient goes on to be summed over the replicas.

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

// The parameters that learn. The others are held in the type that they are used in.
enum class Trained { kAll, kAdapters, kNone };

struct WeightStorage {
  // How the blocks' frozen matrices are held.
  bool fp8 = false;
  bool fp8_products = false;  // In the blocks, and only in passes that train.
  int64_t first_streamed_block = std::numeric_limits<int64_t>::max();  // From it on, on the host.
  // So many of the first blocks keep their whole gradient until a step's last pass.
  int64_t accumulated_blocks = 0;
};

// Every rank of the job makes the same calls, but replicas may differ in their numbers of passes.
class ShardedWeights : public model::WeightStore {
 public:
  // `parameters` must outlive it. Load it before the first pass.
  ShardedWeights(model::Parameters& parameters, Trained trained, WeightStorage storage,
                 const at::TensorOptions& compute, const Mesh& mesh);

  // Reads this rank's shard of every weight. The device holds one streamed block at a time.
  void Load(const WeightSource& source);

  // So many passes that train follow, at least one, and then TakeGradients.
  void BeginStep(int64_t passes);
  void BeginPass(bool training) override;
  void EnterBlock(int64_t block, model::Direction direction) override;
  void EndPass() override;

  // This rank's shards of the trained weights, in fp32 or fp64.
  std::vector<at::Tensor> Masters() const;
  // Shaped like Masters: the sum over all ranks and all of the step's passes.
  std::vector<at::Tensor> TakeGradients();
  // By this rank since BeginStep, as ring collectives send them.
  int64_t bytes_sent() const { return bytes_sent_; }

  // These take buffers that are shaped like Masters, and are FlatLayout's.
  void Fill(const std::vector<at::Tensor>& buffers, const WeightSource& source) const;
  std::vector<Slice> CopyOut(const std::vector<at::Tensor>& buffers) const;

 private:
  // The parameters of one block and kind that are split alike.
  struct Group {
    bool sharded() const { return layout.ranks().size() > 1; }

    FlatLayout layout;
    int64_t block = 0;
    bool trained = false;
    at::ScalarType used_as = at::kFloat;
    bool matrices = false;  // Of a block, and frozen.
    at::Tensor part;        // If it is trained.
    std::optional<FrozenPart> frozen;
    at::Tensor part_gradient;
    at::Tensor whole;
    at::Tensor whole_gradient;  // While it is lent, and between passes if it accumulates.
    bool lends_gradient = false;
    at::Tensor sent;  // `part` as it is used, kept until the gathering is over.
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
  int64_t passes_left_ = 0;  // After the one under way.
  std::vector<Reduction> reductions_;
  std::vector<attention::Pending> replica_sums_;
  int64_t bytes_sent_ = 0;
};

}  // namespace dsv::trainer
