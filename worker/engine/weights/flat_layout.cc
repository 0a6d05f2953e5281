#include "worker/engine/weights/flat_layout.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "models/presets.h"
#include "worker/engine/tensor_ranks.h"

namespace dsv::trainer {
namespace {

using model::Split;

// Each parameter's offset in the flat buffer is a multiple of this number of elements, because
// cuBLAS's fastest kernels need aligned matrices.
constexpr int64_t kAlignment = 128;
static_assert(kAlignment % kFp8WeightsPerScale == 0, "or FP8 would depend on the ranks");

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// This rank's range [first, first + count) when `total` items are divided among the ranks of
// `group`. Each rank gets `most` items, except that the last ranks may get fewer or none.
struct Share {
  Share(int64_t total, const attention::ProcessGroup& group)
      : most(RoundUp(total, group.size()) / group.size()),
        first(std::min(total, group.rank() * most)),
        count(std::min(most, total - first)) {}

  int64_t most, first, count;
};

}  // namespace

FlatLayout::FlatLayout(const std::vector<model::Parameter*>& parameters, const Mesh& mesh)
    : ranks_(mesh.weights), replicas_(mesh.replicas) {
  const Split split = parameters[0]->split;
  if (split != Split::kNone) {
    ranks_ = mesh.split_weights;
    tensor_ = mesh.tensor;
  }
  if (split == Split::kInputs) columns_ = parameters[0]->shape[1] / tensor_.size();
  // Tensor-parallel ranks exchange whole rows, so a shard must not end in the middle of a row.
  const int64_t alignment = std::lcm(kAlignment, std::max<int64_t>(1, columns_));
  for (model::Parameter* parameter : parameters) {
    Member& member = members_.emplace_back(Member{parameter, parameter->shape, elements_});
    member.shape[split == Split::kInputs ? 1 : 0] /= tensor_.size();
    elements_ += RoundUp(c10::multiply_integers(member.shape), alignment);
  }
  elements_ = RoundUp(elements_, alignment * ranks_.size());
}

void FlatLayout::Bind(const at::Tensor& values, const at::Tensor& gradients) const {
  for (const Member& member : members_) {
    const auto view = [&](const at::Tensor& whole) {
      if (!whole.defined()) return whole;
      return whole.narrow(0, member.offset, c10::multiply_integers(member.shape))
          .view(member.shape);
    };
    member.parameter->value = view(values);
    member.parameter->gradient = view(gradients);
  }
}

std::vector<Slice> FlatLayout::Held(const at::Tensor& shard) const {
  const int64_t first = ranks_.rank() * shard_elements();
  std::vector<Slice> held;
  for (const auto& [parameter, shape, offset] : members_) {
    const int64_t begin = std::max(offset, first);
    const int64_t end = std::min(offset + c10::multiply_integers(shape), first + shard_elements());
    if (begin >= end) continue;
    held.push_back({parameter, begin - offset, shard.narrow(0, begin - first, end - begin)});
  }
  return held;
}

int64_t FlatLayout::WholeBegin(const Slice& held) const {
  return held.parameter->elements() / tensor_.size() * tensor_.rank() + held.begin;
}

void FlatLayout::Fill(const at::Tensor& shard, const WeightSource& source) const {
  for (const Slice& held : Held(shard)) {
    if (columns_ > 0) {
      FillColumns(held, source);
    } else {
      held.values.copy_(source(*held.parameter, WholeBegin(held), held.values.numel()));
    }
  }
}

void FlatLayout::FillColumns(const Slice& held, const WeightSource& source) const {
  const int64_t inputs = held.parameter->shape[1];
  const at::Tensor columns = held.values.view({-1, columns_});
  const Share share(columns.size(0), tensor_);
  const at::Tensor rows = columns.new_zeros({share.most, inputs});
  if (share.count > 0) {
    const int64_t begin = (held.begin / columns_ + share.first) * inputs;
    rows.narrow(0, 0, share.count)
        .view(-1)
        .copy_(source(*held.parameter, begin, share.count * inputs));
  }
  columns.copy_(
      TensorRanks(tensor_).AllToAll(rows, /*cut=*/1, /*join=*/0).narrow(0, 0, columns.size(0)));
}

Slice FlatLayout::WholeRows(const Slice& held) const {
  const at::Tensor columns = held.values.view({-1, columns_});
  const Share share(columns.size(0), tensor_);
  const int64_t padding = share.most * tensor_.size() - columns.size(0);
  const at::Tensor rows = TensorRanks(tensor_).AllToAll(
      at::constant_pad_nd(columns, {0, 0, 0, padding}), /*cut=*/0, /*join=*/1);
  return {held.parameter, (held.begin / columns_ + share.first) * rows.size(1),
          rows.narrow(0, 0, share.count).flatten()};
}

void FlatLayout::CopyOut(const at::Tensor& shard, std::vector<Slice>& slices) const {
  for (const Slice& held : Held(shard)) {
    const auto [parameter, begin, values] =
        columns_ > 0 ? WholeRows(held) : Slice{held.parameter, WholeBegin(held), held.values};
    const Share share(values.numel(), replicas_);
    if (share.count == 0) continue;
    slices.push_back({parameter, begin + share.first,
                      values.narrow(0, share.first, share.count)
                          .to(at::kCPU, values.scalar_type(), false, /*copy=*/true)});
  }
}

}  // namespace dsv::trainer
