#include "worker/engine/weights/sharded_weights.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <map>
#include <tuple>
#include <utility>

namespace dsv::trainer {
namespace {

using model::Parameter;
using model::ParameterKind;
using model::Split;

// Returns the bytes that each rank sends in a ring all-gather or reduce-scatter of `whole`.
int64_t RingBytes(const at::Tensor& whole, const attention::ProcessGroup& ranks) {
  return static_cast<int64_t>(whole.nbytes()) * (ranks.size() - 1) / ranks.size();
}

}  // namespace

ShardedWeights::ShardedWeights(model::Parameters& parameters, Trained trained,
                               WeightStorage storage, const at::TensorOptions& compute,
                               const Mesh& mesh)
    : replicas_(mesh.replicas), storage_(storage), device_(compute.device()) {
  const at::ScalarType dtype = compute.dtype().toScalarType();
  const at::ScalarType precise = at::toOpMathType(dtype);
  std::map<std::tuple<int64_t, ParameterKind, bool, Split, int64_t>, std::vector<Parameter*>> alike;
  for (Parameter& parameter : parameters) {
    const bool adapter = parameter.kind == ParameterKind::kAdapter;
    parameter.trained = trained == Trained::kAll || (trained == Trained::kAdapters && adapter);
    if (storage.fp8_products && parameter.block != Parameter::kWholePass)
      in_fp8_.push_back(&parameter);
    // Biases are left out of FP8 storage, because they are too small for FP8 to save much memory.
    const bool matrices = !parameter.trained && !adapter &&
                          parameter.block != Parameter::kWholePass &&
                          (parameter.shape.size() > 1 || !storage.fp8);
    const int64_t inputs = parameter.split == Split::kInputs ? parameter.shape[1] : 0;
    alike[{parameter.block, parameter.kind, matrices, parameter.split, inputs}].push_back(
        &parameter);
  }
  for (const auto& [key, members] : alike) {
    const Parameter& any = *members[0];
    Group group{.layout = FlatLayout(members, mesh),
                .block = any.block,
                .trained = any.trained,
                .used_as = any.kind == ParameterKind::kPrecise ? precise : dtype,
                .matrices = std::get<bool>(key)};
    if (any.trained) group.part = at::zeros(group.layout.shard_elements(), compute.dtype(precise));
    groups_.push_back(std::move(group));
  }
}

void ShardedWeights::Load(const WeightSource& source) {
  for (Group& group : groups_) {
    const at::Tensor part = group.trained ? group.part
                                          : at::zeros({group.layout.shard_elements()},
                                                      at::device(device_).dtype(group.used_as));
    group.layout.Fill(part, source);
    if (group.trained) continue;
    group.frozen.emplace(
        part, /*fp8=*/group.matrices && storage_.fp8,
        /*on_host=*/group.matrices && group.block >= storage_.first_streamed_block);
  }
}

void ShardedWeights::BeginStep(int64_t passes) {
  passes_left_ = passes;
  bytes_sent_ = 0;
}

void ShardedWeights::BeginPass(bool training) {
  if (training) --passes_left_;
  for (Parameter* parameter : in_fp8_) parameter->in_fp8 = training;
  Unshard(Parameter::kWholePass, training);
  for (Group& group : groups_) {
    if (group.block == 0) Gather(group);
  }
}

void ShardedWeights::EnterBlock(int64_t block, Direction direction) {
  if (current_block_ && *current_block_ != block) Reshard(*current_block_);
  current_block_ = block;
  const bool backward = direction == Direction::kBackward;
  Unshard(block, /*with_gradients=*/backward);
  for (Group& group : groups_) {
    const int64_t ahead = backward ? block - group.block : group.block - block;
    // Start gathering the next block's weights. A buffer that is not sharded needs only a dtype
    // conversion, and converting it early would waste memory.
    if (ahead == 1 && group.sharded()) Gather(group);
    if (ahead == (group.sharded() ? 2 : 1) && group.frozen) group.frozen->Prefetch();
  }
}

void ShardedWeights::EndPass() {
  if (current_block_) Reshard(*std::exchange(current_block_, std::nullopt));
  Reshard(Parameter::kWholePass);
  FinishReductions();
}

void ShardedWeights::Gather(Group& group) {
  if (group.whole.defined()) return;
  const at::Tensor part = group.trained ? group.part.to(group.used_as) : group.frozen->Take();
  if (!group.sharded()) {
    group.whole = part;
    return;
  }
  group.whole = at::empty({group.layout.elements()}, part.options());
  group.sent = part;
  group.gathering = group.layout.ranks().AllGather(group.whole, part);
  bytes_sent_ += RingBytes(group.whole, group.layout.ranks());
}

void ShardedWeights::Unshard(int64_t block, bool with_gradients) {
  for (Group& group : groups_) {
    if (group.block == block) Gather(group);
  }
  for (Group& group : groups_) {
    if (group.block != block) continue;
    group.gathering.Wait();
    group.sent.reset();
    group.takes_gradient = with_gradients && group.trained;
    if (group.takes_gradient && !group.whole_gradient.defined()) {
      // The gradient is allocated as late as possible, to reuse the memory of freed activations.
      group.whole_gradient = at::zeros({group.layout.elements()}, group.part.options());
    }
    group.layout.Bind(group.whole, group.takes_gradient ? group.whole_gradient : at::Tensor());
  }
}

void ShardedWeights::Reshard(int64_t block) {
  FinishReductions();
  for (Group& group : groups_) {
    if (group.block != block) continue;
    group.layout.Bind({}, {});
    group.whole.reset();
    // Parameters outside the transformer blocks have `block` -1, so they always keep an unsharded
    // gradient between micro-batches. That gradient exists throughout every training pass anyway,
    // so peak memory does not grow.
    const bool accumulates = !group.sharded() || block < storage_.accumulated_blocks;
    if (group.takes_gradient && (passes_left_ == 0 || !accumulates)) Reduce(group);
  }
}

void ShardedWeights::Reduce(Group& group) {
  const at::Tensor whole = std::exchange(group.whole_gradient, {});
  if (!group.sharded()) return AddToShard(group, whole);
  const at::Tensor part = at::empty_like(group.part);
  reductions_.push_back({&group, whole, part, group.layout.ranks().ReduceScatter(part, whole)});
  bytes_sent_ += RingBytes(whole, group.layout.ranks());
}

void ShardedWeights::FinishReductions() {
  for (Reduction& reduction : reductions_) {
    reduction.pending.Wait();
    AddToShard(*reduction.group, reduction.part);
  }
  reductions_.clear();
}

void ShardedWeights::AddToShard(Group& group, const at::Tensor& gradient) {
  at::Tensor& sum = group.part_gradient;
  sum = sum.defined() ? sum.add_(gradient) : gradient;
  if (passes_left_ > 0) return;
  replica_sums_.push_back(replicas_.AllReduce(sum));
  bytes_sent_ += 2 * RingBytes(sum, replicas_);
}

std::vector<at::Tensor> ShardedWeights::Masters() const {
  std::vector<at::Tensor> masters;
  for (const Group& group : groups_) {
    if (group.trained) masters.push_back(group.part);
  }
  return masters;
}

std::vector<at::Tensor> ShardedWeights::TakeGradients() {
  TORCH_CHECK(passes_left_ == 0, "the step's count of passes was off by ", passes_left_);
  for (attention::Pending& sum : replica_sums_) sum.Wait();
  replica_sums_.clear();
  std::vector<at::Tensor> gradients;
  for (Group& group : groups_) {
    if (group.trained) gradients.push_back(std::exchange(group.part_gradient, {}));
  }
  return gradients;
}

void ShardedWeights::Fill(const std::vector<at::Tensor>& buffers,
                          const WeightSource& source) const {
  size_t next = 0;
  for (const Group& group : groups_) {
    if (group.trained) group.layout.Fill(buffers.at(next++), source);
  }
}

std::vector<Slice> ShardedWeights::CopyOut(const std::vector<at::Tensor>& buffers) const {
  std::vector<Slice> slices;
  size_t next = 0;
  for (const Group& group : groups_) {
    if (group.trained) group.layout.CopyOut(buffers.at(next++), slices);
  }
  return slices;
}

}  // namespace dsv::trainer
