#include "worker/engine/sharded_weights.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <map>
#include <utility>

namespace dsv::trainer {
namespace {

using model::Parameter;
using model::ParameterKind;

// In elements. cuBLAS has its fastest kernels only for aligned matrices.
constexpr int64_t kAlignment = 128;

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

at::Tensor View(const at::Tensor& whole, int64_t offset, const Parameter& parameter) {
  if (!whole.defined()) return whole;
  return whole.narrow(0, offset, parameter.elements()).view(parameter.shape);
}

}  // namespace

ShardedWeights::ShardedWeights(model::Parameters& parameters, Trained trained,
                               const at::TensorOptions& compute, attention::ProcessGroup ranks)
    : ranks_(std::move(ranks)) {
  const at::ScalarType dtype = compute.dtype().toScalarType();
  const at::ScalarType precise = at::toOpMathType(dtype);
  std::map<std::pair<int64_t, ParameterKind>, Group> groups;
  for (Parameter& parameter : parameters) {
    Group& group = groups[{parameter.block, parameter.kind}];
    group.block = parameter.block;
    group.trained = trained == Trained::kAll ||
                    (trained == Trained::kAdapters && parameter.kind == ParameterKind::kAdapter);
    group.used_as = parameter.kind == ParameterKind::kPrecise ? precise : dtype;
    group.members.push_back({&parameter, group.elements});
    group.elements += RoundUp(parameter.elements(), kAlignment);
  }
  for (auto& [key, group] : groups) {
    group.elements = RoundUp(group.elements, kAlignment * ranks_.size());
    group.part = at::zeros({group.elements / ranks_.size()},
                           compute.dtype(group.trained ? precise : group.used_as));
    groups_.push_back(std::move(group));
  }
}

void ShardedWeights::BeginPass(bool training) {
  Lend(Parameter::kWholePass, training);
  Gather(0);
}

void ShardedWeights::EnterBlock(int64_t block, model::Direction direction) {
  if (current_block_ && *current_block_ != block) TakeBack(*current_block_);
  current_block_ = block;
  const bool backward = direction == model::Direction::kBackward;
  Lend(block, /*with_gradients=*/backward);
  // A lone rank has no transfer to hide, so casting early would only cost memory.
  if (ranks_.size() > 1) Gather(backward ? block - 1 : block + 1);
}

void ShardedWeights::EndPass() {
  if (current_block_) TakeBack(*std::exchange(current_block_, std::nullopt));
  TakeBack(Parameter::kWholePass);
  FinishReductions();
}

void ShardedWeights::Gather(int64_t block) {
  for (Group& group : groups_) {
    if (group.block != block || group.whole.defined()) continue;
    const at::Tensor part = group.part.to(group.used_as);
    if (ranks_.size() == 1) {
      group.whole = part;
      continue;
    }
    group.whole = at::empty({group.elements}, part.options());
    group.sent = part;
    group.gathering = ranks_.AllGather(group.whole, part);
  }
}

void ShardedWeights::Lend(int64_t block, bool with_gradients) {
  Gather(block);
  for (Group& group : groups_) {
    if (group.block != block) continue;
    group.gathering.Wait();
    group.sent.reset();
    if (with_gradients && group.trained) {
      // Made only now, when the backward pass has begun to free activations.
      group.whole_gradient = ranks_.size() == 1 && group.part_gradient.defined()
                                 ? group.part_gradient
                                 : at::zeros({group.elements}, group.part.options());
    }
    for (const auto& [parameter, offset] : group.members) {
      parameter->value = View(group.whole, offset, *parameter);
      parameter->gradient = View(group.whole_gradient, offset, *parameter);
    }
  }
}

void ShardedWeights::TakeBack(int64_t block) {
  FinishReductions();
  for (Group& group : groups_) {
    if (group.block != block) continue;
    for (const Member& member : group.members) {
      member.parameter->value.reset();
      member.parameter->gradient.reset();
    }
    group.whole.reset();
    const at::Tensor gradient = std::exchange(group.whole_gradient, {});
    if (!gradient.defined()) continue;
    if (ranks_.size() == 1) {
      group.part_gradient = gradient;
    } else {
      const at::Tensor part = at::empty_like(group.part);
      reductions_.push_back({&group, gradient, part, ranks_.ReduceScatter(part, gradient)});
    }
  }
}

void ShardedWeights::FinishReductions() {
  for (Reduction& reduction : reductions_) {
    reduction.pending.Wait();
    at::Tensor& sum = reduction.group->part_gradient;
    sum = sum.defined() ? sum.add_(reduction.part) : reduction.part;
  }
  reductions_.clear();
}

std::vector<at::Tensor> ShardedWeights::Masters() const {
  std::vector<at::Tensor> masters;
  for (const Group& group : groups_) {
    if (group.trained) masters.push_back(group.part);
  }
  return masters;
}

std::vector<at::Tensor> ShardedWeights::TakeGradients() {
  std::vector<at::Tensor> gradients;
  for (Group& group : groups_) {
    if (group.trained) gradients.push_back(std::exchange(group.part_gradient, {}));
  }
  return gradients;
}

void ShardedWeights::AppendSlices(const Group& group, const at::Tensor& part,
                                  std::vector<Slice>& slices) const {
  const int64_t part_begin = ranks_.rank() * part.numel();
  for (const auto& [parameter, offset] : group.members) {
    const int64_t begin = std::max(offset, part_begin);
    const int64_t end = std::min(offset + parameter->elements(), part_begin + part.numel());
    if (begin >= end) continue;
    slices.push_back({parameter, begin - offset, part.narrow(0, begin - part_begin, end - begin)});
  }
}

std::vector<Slice> ShardedWeights::Slices(const std::vector<at::Tensor>& buffers) const {
  std::vector<Slice> slices;
  size_t next = 0;
  for (const Group& group : groups_) {
    if (group.trained) AppendSlices(group, buffers.at(next++), slices);
  }
  return slices;
}

std::vector<Slice> ShardedWeights::WeightSlices() const {
  std::vector<Slice> slices;
  for (const Group& group : groups_) AppendSlices(group, group.part, slices);
  return slices;
}

}  // namespace dsv::trainer
