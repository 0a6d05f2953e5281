// A gradient check runs some clips with both sparse and dense attention, and measures the cosine
// between the two gradients of the model's weights. GradientChecks decides when a check is due, and
// turns the results into a tolerance. The tolerance is the relative error in attention's output at
// which nine clips in ten reach the target cosine. Each kind of clip (a size and a range of noise
// levels) has its own tolerance.
//
// The caller runs the checks' forward and backward passes. If the caller never does, the tolerance
// stays at a cautious default.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "attention/sparsity/budgeting/sensitivity.h"
#include "attention/sparsity/budgeting/stages.h"
#include "attention/sparsity/options.h"

namespace dsv::sparsity {

class GradientChecks {
 public:
  // `options` must outlive this.
  explicit GradientChecks(const Options& options);

  // Returns whether the current step should make a check.
  bool Due(const Stages& stages) const;
  // Returns whether the caller has stopped making the checks that are due. The tolerance is then no
  // higher than its cautious default.
  bool Overdue() const;
  // Returns whether the next check should run the sparse kernels with every key selected. Such a
  // check measures how much of the cosine is lost to rounding, which more keys cannot win back.
  bool MeasuresRounding() const { return Get(kWantsRounding) != 0; }
  // Records a check's `cosine`. `clips` counts the check's clips by kind, and `error` is the
  // relative error in attention's output that was predicted for those clips.
  void Add(const Stages& stages, const KindCounts& clips, double error, double cosine);
  void EndStep();
  void Forget();

  // Returns the target cosine. It is the user's `gradient_cosine`, unless rounding alone uses up
  // more than half of the gap between `gradient_cosine` and 1. In that case the target is lower.
  double Target() const;
  // Returns the relative error in attention's output that is allowed for clips of this kind.
  double Tolerance(const Stages& stages, ClipKind kind) const;
  // Returns whether the dense steps at the start of training may end. They may if there has been no
  // check, or if the last check reached the target and no measurement of rounding is pending.
  bool Settled() const;

  // Returns the tensors that a checkpoint must hold. They are not copies.
  NamedTensors State() const;

 private:
  // These index `figures_`, which is a tensor so that checkpoints can store it.
  enum Figure {
    kChecks,
    kStepsSinceCheck,
    kSparseStepsAtCheck,
    kMissed,  // 1 if the last check was below the target.
    kWantsRounding,
    kRoundingLoss,  // A moving average of 1 - cosine in the checks that measure rounding.
    kFigures
  };
  double Get(Figure figure) const { return figures_.const_data_ptr<double>()[figure]; }
  void Set(Figure figure, double value) { figures_.data_ptr<double>()[figure] = value; }
  double AgeAtCheck() const;

  const Options& options_;
  Sensitivity sensitivity_;
  at::Tensor figures_;
};

}  // namespace dsv::sparsity
