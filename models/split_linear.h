// A linear layer whose matrix a tensor-parallel group may split, by its outputs or by its inputs.
//
// Outside these layers a rank holds all channels of its own tokens, so norms, RoPE, gates and
// attention need know nothing of the split (sequence parallelism). Inside them it holds its own
// channels of all the group's tokens. The collectives that convert between the two are nodes in
// autograd's graph, so every rank of the group must build the same graph, even a rank without
// tokens.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "models/derivative.h"
#include "models/linear.h"
#include "models/tensor_group.h"

namespace dsv::model {

// Each method matches the Linear method of the same name. `padded` is the most tokens that `x` has
// on any rank of the group.
class SplitLinear {
 public:
  SplitLinear() = default;
  // `part` is this rank's part of the layer, or the whole layer if `group` is null.
  SplitLinear(Linear part, const TensorGroup* group) : part_(part), group_(group) {}

  SplitLinear WithoutFp8() const { return {part_.WithoutFp8(), group_}; }

  // Whether the norm before this layer should also produce its output in FP8. Under tensor
  // parallelism it should not, since the ranks exchange bf16.
  bool TakesFp8() const { return group_ == nullptr && part_.InFp8(); }

  // Runs several layers, which must be split by their outputs, on one input.
  static Tensors Each(const std::vector<SplitLinear>& layers, const kernels::Branch& branch,
                      int64_t padded);
  // Like Each, for an `x` that every rank holds whole, such as the text.
  static Tensors EachOfWhole(const std::vector<SplitLinear>& layers, const at::Tensor& x);

  // These need a layer that is split by its inputs. `up` must be split by its outputs.
  at::Tensor Add(const at::Tensor& residual, const at::Tensor& x, int64_t padded) const;
  at::Tensor AddGated(const at::Tensor& residual, const at::Tensor& x, const at::Tensor& gate,
                      int64_t padded) const;
  at::Tensor AddGatedMlp(const kernels::Branch& branch, const SplitLinear& up,
                         const at::Tensor& gate, OutputUse use, int64_t padded) const;

 private:
  static Tensors EachPart(const std::vector<SplitLinear>& layers, const at::Tensor& x,
                          const kernels::Fp8Rows& in_fp8 = {});
  at::Tensor AddGatedSum(const at::Tensor& residual, const at::Tensor& channels, bool gelu,
                         const at::Tensor& gate, OutputUse use) const;

  Linear part_;
  const TensorGroup* group_ = nullptr;
};

}  // namespace dsv::model
