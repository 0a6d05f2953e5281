// A head's predictor is a pair of learnt projections that take its queries and keys down to a few
// features each. The features' dot products imitate attention's logits, so keys can be scored, and
// queries grouped, at a fraction of attention's cost.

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

// This holds the projections of every head of every block, and their Adam state. It computes its
// gradients by hand, so it stays out of the model's graph and works where autograd is off.
//
// Queries and keys are [batch, heads, tokens, head_dim], after RoPE. No method waits for the
// device.
class Predictor {
 public:
  static constexpr int64_t kRank = kernels::kFeatureRank;

  explicit Predictor(const Options& options);

  // These two return the features, [batch, heads, tokens, kRank].
  at::Tensor ProjectQueries(const HeadSet& heads, const at::Tensor& queries) const;
  at::Tensor ProjectKeys(const HeadSet& heads, const at::Tensor& keys) const;

  // Computes the loss of a few sampled queries against all keys, and adds its gradient to
  // gradient(). The heads must be consecutive. If `want_loss` is set, it returns the loss as
  // [batch, heads]. Cross-entropy is reported as a KL divergence, so 0 is perfect.
  at::Tensor Learn(const HeadSet& heads, const at::Tensor& queries, const at::Tensor& keys,
                   bool want_loss);

  // Returns the gradient, summed over clips, as [blocks, 2, heads, head_dim, kRank]; the 2 is for
  // queries and keys. The caller must sum it over the ranks before Update.
  const at::Tensor& gradient() const { return gradient_; }

  // Takes an Adam step and clears the gradient. The learning rate is `rate` times the typical size
  // of an initial weight.
  void Update(double rate);

  // Returns the tensors that a checkpoint must hold. They are not copies, so a caller restores a
  // state by writing to them and then calling Refresh.
  NamedTensors State() const;
  void Refresh();

 private:
  at::Tensor Project(const HeadSet& heads, int64_t side, const at::Tensor& rows) const;

  PredictorLoss loss_;
  // The master weights are shaped like the gradient, and are fp32 or fp64.
  at::Tensor weight_;
  // This is a copy of the weights in the type of the queries and keys.
  at::Tensor rounded_;
  at::Tensor gradient_;
  at::Tensor first_moment_;
  at::Tensor second_moment_;
  // The number of Adam steps taken, as fp64 [1] on the CPU.
  at::Tensor updates_;
};

}  // namespace dsv::sparsity
