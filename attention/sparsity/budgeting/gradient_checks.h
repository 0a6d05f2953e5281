// A gradient check runs some clips with both sparse and dense attention, and measures the cosine
// between the two gradients of the model's weights. GradientChecks decides when a check is due, and
// turns the results into a tolerance. The tolerance is the relative error in attention's output at
// which nine clips in ten reach the target cosine. Each kind of clip (a size and a range of noise
// levels) has its own tolerance. A large rise in a tolerance takes effect in a step that makes a
// check, so a run does not go on with far fewer keys than it has tested.
//
// The caller runs the checks' forward and backward passes. If the caller never runs a check, the
// tolerance stays at a cautious default.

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
  // `options` must outlive this object.
  explicit GradientChecks(const Options& options);

  // Returns whether the current step should make a check.
  bool Due(const Stages& stages) const;
  // Returns whether the current step may try a higher tolerance. Only the first step in which a
  // check is due may do so, because the caller might never make that check.
  bool MayRise(const Stages& stages) const;
  // Returns whether a check is more than 100 steps late. The tolerance is then no higher than its
  // cautious default.
  bool Overdue() const;
  // Returns whether the next check should run the sparse kernels with every key selected. That
  // check measures how far floating-point rounding alone lowers the cosine.
  bool MeasuresRounding() const { return Get(kWantsRounding) != 0; }
  // Records a check's `cosine`. `clips` counts the check's clips by kind, and `error` is the
  // relative error in attention's output that was predicted for those clips.
  void Add(const Stages& stages, const KindCounts& clips, double error, double cosine);
  void EndStep();
  void Forget();

  // Returns the target cosine. The target is Options::gradient_cosine, but is lowered if
  // floating-point rounding alone costs more than half of 1 - gradient_cosine.
  double Target() const;
  // Returns the relative error in attention's output that is allowed for clips of this kind.
  double Tolerance(const Stages& stages, ClipKind kind) const;
  // Returns whether the checks allow the dense warm-up to end: either there has been no check, or
  // the last check reached the target cosine and MeasuresRounding is false.
  bool Settled() const;

  // Returns the tensors that a checkpoint must hold. They are not copies.
  NamedTensors State() const;

 private:
  // Indices into `figures_`, which is a tensor so that checkpoints can store it.
  enum Figure {
    kChecks,
    kStepsSinceCheck,
    kSparseStepsAtCheck,
    kMissed,  // 1 if the last check's cosine was below the target.
    kWantsRounding,
    kRoundingLoss,  // A moving average of 1 - cosine in the checks that measure rounding.
    kFigures
  };
  double Get(Figure figure) const { return figures_.const_data_ptr<double>()[figure]; }
  void Set(Figure figure, double value) { figures_.data_ptr<double>()[figure] = value; }
  double AgeAtCheck() const;
  // Returns the number of steps from the last check to the next, once the warm-up is over.
  double Interval() const;
  // Returns the tolerance that the checks so far support, from a check at `age` to the next check.
  double SupportedTolerance(ClipKind kind, double age) const;

  const Options& options_;
  Sensitivity sensitivity_;
  at::Tensor figures_;
  at::Tensor checked_tolerances_;  // Each kind's tolerance in the step of the last check.
};

}  // namespace dsv::sparsity
