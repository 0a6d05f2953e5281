// A head's predictor is a pair of learnt linear projections that reduce each query and key to a few
// features. The features' dot products approximate attention's logits, so DSV can score keys and
// group similar queries far more cheaply than it can compute attention.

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

// Holds the projections of every head of every block, and their Adam state. The gradients are
// computed without autograd, so Predictor stays out of the model's graph and works in no-grad mode.
//
// Queries and keys are [batch, heads, tokens, head_dim], after RoPE. No method waits for the
// device.
class Predictor {
 public:
  static constexpr int64_t kRank = kernels::kFeatureRank;

  explicit Predictor(const Options& options);

  // Both methods return the features, [batch, heads, tokens, kRank].
  at::Tensor ProjectQueries(const HeadSet& heads, const at::Tensor& queries) const;
  at::Tensor ProjectKeys(const HeadSet& heads, const at::Tensor& keys) const;

  // Compares the predicted with the exact logits, for a few sampled queries and all keys, and adds
  // the loss's gradient to gradient(). The heads must be consecutive. With `want_loss`, returns the
  // loss as [batch, heads]. Cross-entropy is reported as a KL divergence, which is 0 at best.
  at::Tensor Learn(const HeadSet& heads, const at::Tensor& queries, const at::Tensor& keys,
                   bool want_loss);

  // Returns the gradient, summed over clips, as [blocks, 2, heads, head_dim, kRank], with the query
  // projection before the key projection. The caller must all-reduce the gradient before Update.
  const at::Tensor& gradient() const { return gradient_; }

  // Takes an Adam step and clears the gradient. The learning rate is `rate` / sqrt(head_dim), so
  // `rate` is relative to the typical size of an initial weight.
  void Update(double rate);

  // Returns the tensors that a checkpoint must hold. To restore a state, write into the returned
  // tensors, which are not copies, and then call Refresh.
  NamedTensors State() const;
  void Refresh();

 private:
  at::Tensor Project(const HeadSet& heads, int64_t side, const at::Tensor& rows) const;

  PredictorLoss loss_;
  // The master weights are shaped like the gradient, and are fp32 or fp64.
  at::Tensor weight_;
  // A copy of `weight_` in the dtype of the queries and keys.
  at::Tensor rounded_;
  at::Tensor gradient_;
  at::Tensor first_moment_;
  at::Tensor second_moment_;
  // The number of Adam steps taken, as fp64 [1] on the CPU.
  at::Tensor updates_;
};

}  // namespace dsv::sparsity
