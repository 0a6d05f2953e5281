// The model's weights and gradients, split evenly over all of a job's ranks.
//
// A block's parameters lie in one flat buffer, of which each rank holds a part. The whole buffer
// exists, in the compute type, only for the block that is running and the one that is next; its
// gradient is reduced while the block before it runs. With one rank, all that is left is the cast.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "attention/exchange/process_group.h"
#include "models/parameters.h"
#include "worker/engine/frozen_part.h"
#include "worker/engine/weight_source.h"

namespace dsv::trainer {

// A rank's part of one flattened parameter, or of state that is shaped like it.
struct Slice {
  const model::Parameter* parameter = nullptr;
  int64_t begin = 0;
  at::Tensor values;  // A view: writing to it changes the state.
};

void Fill(const std::vector<Slice>& slices, const WeightSource& source);

// The parameters that learn. The others are held in the type that they are used in.
enum class Trained { kAll, kAdapters, kNone };

// How the blocks' frozen matrices are held.
struct FrozenStorage {
  bool fp8 = false;
  int64_t first_streamed_block = std::numeric_limits<int64_t>::max();  // From it on, on the host.
};

class ShardedWeights : public model::WeightStore {
 public:
  // `parameters` must outlive it. Load it before the first pass.
  ShardedWeights(model::Parameters& parameters, Trained trained, FrozenStorage storage,
                 const at::TensorOptions& compute, attention::ProcessGroup ranks);

  // Reads this rank's part of every weight. The device holds one streamed block at a time.
  void Load(const WeightSource& source);

  void BeginPass(bool training) override;
  void EnterBlock(int64_t block, model::Direction direction) override;
  void EndPass() override;

  // This rank's flat parts of the trained weights, in fp32 or fp64.
  std::vector<at::Tensor> Masters() const;
  // Shaped like Masters: the sum over all ranks and all passes since the last call.
  std::vector<at::Tensor> TakeGradients();

  // Cuts buffers that are shaped like Masters by parameter.
  std::vector<Slice> Slices(const std::vector<at::Tensor>& buffers) const;

 private:
  struct Member {
    model::Parameter* parameter;
    int64_t offset;
  };
  // The parameters of one block and kind.
  struct Group {
    int64_t block = 0;
    bool trained = false;
    at::ScalarType used_as = at::kFloat;
    std::vector<Member> members;
    int64_t elements = 0;
    bool matrices = false;  // Of a block, and frozen.
    at::Tensor part;        // If it is trained.
    std::optional<FrozenPart> frozen;
    at::Tensor part_gradient;
    at::Tensor whole;
    at::Tensor whole_gradient;
    at::Tensor sent;  // `part` as it is used, kept until the gathering is over.
    attention::Pending gathering;
  };
  struct Reduction {
    Group* group;
    at::Tensor whole;
    at::Tensor part;
    attention::Pending pending;
  };

  void Prefetch(int64_t block);
  void Gather(int64_t block);
  void Lend(int64_t block, bool with_gradients);
  void TakeBack(int64_t block);
  void FinishReductions();
  void AppendSlices(const Group& group, const at::Tensor& part, std::vector<Slice>& slices) const;

  attention::ProcessGroup ranks_;
  FrozenStorage storage_;
  at::Device device_;
  std::vector<Group> groups_;
  std::optional<int64_t> current_block_;
  std::vector<Reduction> reductions_;
};

}  // namespace dsv::trainer
