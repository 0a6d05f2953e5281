// Low-rank projections of queries and keys whose product imitates attention's logits.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "kernels/runs.h"

namespace dsv::sparsity {

using NamedTensors = std::map<std::string, at::Tensor>;

// One pair of projections for each head of each block, with its own Adam state. It differentiates
// by hand, so it stays out of the model's graph and works where autograd is off.
//
// Rows are [batch, heads, tokens, head_dim], after RoPE. Nothing here waits for the device.
class Predictor {
 public:
  static constexpr int64_t kRank = kernels::kFeatureRank;

  explicit Predictor(const Options& options);

  // To [batch, heads, tokens, kRank].
  at::Tensor ProjectQueries(const HeadSet& heads, const at::Tensor& queries) const;
  at::Tensor ProjectKeys(const HeadSet& heads, const at::Tensor& keys) const;

  // Adds to gradient() that of a few queries against all keys, for consecutive heads. Returns their
  // loss, [batch, heads], if asked. Cross-entropy is given less the exact entropy, so 0 is perfect.
  at::Tensor Learn(const HeadSet& heads, const at::Tensor& queries, const at::Tensor& keys,
                   bool want_loss);

  // [blocks, 2, heads, head_dim, kRank], summed over clips. Sum it over ranks before Update.
  const at::Tensor& gradient() const { return gradient_; }

  // Applies the gradient and clears it. `rate` is relative to the size of a fresh weight.
  void Update(double rate);

  // The tensors that a checkpoint must hold; they are not copies. Call Refresh after writing them.
  NamedTensors State() const;
  void Refresh();

 private:
  at::Tensor Project(const HeadSet& heads, int64_t side, const at::Tensor& rows) const;

  PredictorLoss loss_;
  at::Tensor weight_;   // Shaped like the gradient; fp32 or fp64.
  at::Tensor rounded_;  // The weight in the rows' type.
  at::Tensor gradient_;
  at::Tensor first_moment_;
  at::Tensor second_moment_;
  at::Tensor updates_;  // fp64 [1], on the CPU.
};

}  // namespace dsv::sparsity
