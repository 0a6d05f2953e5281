#include "worker/engine/sharded_weights.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace dsv::trainer {
namespace {

using model::Parameter;
using model::ParameterKind;

// In elements. cuBLAS has its fastest kernels only for aligned matrices.
constexpr int64_t kAlignment = 128;
static_assert(kAlignment % FrozenPart::kScaledTogether == 0, "or FP8 would depend on the ranks");

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

at::Tensor View(const at::Tensor& whole, int64_t offset, const Parameter& parameter) {
  if (!whole.defined()) return whole;
  return whole.narrow(0, offset, parameter.elements()).view(parameter.shape);
}

}  // namespace

ShardedWeights::ShardedWeights(model::Parameters& parameters, Trained trained,
                               FrozenStorage storage, const at::TensorOptions& compute,
                               attention::ProcessGroup ranks)
    : ranks_(std::move(ranks)), storage_(storage), device_(compute.device()) {
  const at::ScalarType dtype = compute.dtype().toScalarType();
  const at::ScalarType precise = at::toOpMathType(dtype);
  std::map<std::tuple<int64_t, ParameterKind, bool>, Group> groups;
  for (Parameter& parameter : parameters) {
    const bool adapter = parameter.kind == ParameterKind::kAdapter;
    parameter.trained = trained == Trained::kAll || (trained == Trained::kAdapters && adapter);
    // Biases are too few to be worth rounding.
    const bool matrices = !parameter.trained && !adapter &&
                          parameter.block != Parameter::kWholePass &&
                          (parameter.shape.size() > 1 || !storage.fp8);
    Group& group = groups[{parameter.block, parameter.kind, matrices}];
    group.block = parameter.block;
    group.trained = parameter.trained;
    group.matrices = matrices;
    group.used_as = parameter.kind == ParameterKind::kPrecise ? precise : dtype;
    group.members.push_back({&parameter, group.elements});
    group.elements += RoundUp(parameter.elements(), kAlignment);
  }
  for (auto& [key, group] : groups) {
    group.elements = RoundUp(group.elements, kAlignment * ranks_.size());
    if (group.trained) {
      group.part = at::zeros({group.elements / ranks_.size()}, compute.dtype(precise));
    }
    groups_.push_back(std::move(group));
  }
}

void ShardedWeights::Load(const WeightSource& source) {
  for (Group& group : groups_) {
    const at::Tensor part = group.trained ? group.part
                                          : at::zeros({group.elements / ranks_.size()},
                                                      at::device(device_).dtype(group.used_as));
    std::vector<Slice> slices;
    AppendSlices(group, part, slices);
    Fill(slices, source);
    if (group.trained) continue;
    group.frozen.emplace(
        part, /*fp8=*/group.matrices && storage_.fp8,
        /*on_host=*/group.matrices && group.block >= storage_.first_streamed_block);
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
  const int64_t onward = backward ? -1 : 1;
  Lend(block, /*with_gradients=*/backward);
  // A lone rank has no gathering to hide, so casting early would only cost memory.
  if (ranks_.size() > 1) Gather(block + onward);
  Prefetch(block + (ranks_.size() > 1 ? 2 : 1) * onward);
}

void ShardedWeights::EndPass() {
  if (current_block_) TakeBack(*std::exchange(current_block_, std::nullopt));
  TakeBack(Parameter::kWholePass);
  FinishReductions();
}

void ShardedWeights::Prefetch(int64_t block) {
  for (Group& group : groups_) {
    if (group.block == block && group.frozen) group.frozen->Prefetch();
  }
}

void ShardedWeights::Gather(int64_t block) {
  for (Group& group : groups_) {
    if (group.block != block || group.whole.defined()) continue;
    const at::Tensor part = group.trained ? group.part.to(group.used_as) : group.frozen->Take();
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

void Fill(const std::vector<Slice>& slices, const WeightSource& source) {
  for (const Slice& slice : slices) {
    slice.values.copy_(source(*slice.parameter, slice.begin, slice.values.numel()));
  }
}

}  // namespace dsv::trainer
