// A gradient check runs some clips with both sparse and dense attention, and measures the cosine
// between the two gradients of the model's weights. This class decides when a check is due. From
// the results it derives a tolerance, the relative error in attention's output at which the cosine
// stays above its target for most clips, for each kind of clip (a size and a range of noise
// levels).
//
// The caller runs the passes. If it never does, the tolerance stays at a cautious default.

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

  // Returns whether the current step should make a check. `step_speedup` is the time of a dense
  // step divided by that of a sparse one, and so is a check's cost in sparse steps.
  bool Due(const Stages& stages, double step_speedup) const;
  // Returns whether the next check should give the sparse kernels every key. That shows how far
  // rounding alone moves the gradient, which no number of keys can undo.
  bool MeasuresRounding() const { return Get(kWantsRounding) != 0; }
  // Records a check's `cosine`. `error` is the relative error in attention's output that its clips
  // were expected to have at the densities that they ran with.
  void Add(const Stages& stages, const KindCounts& clips, double error, double cosine);
  void EndStep();
  void Forget();

  // Returns the cosine that the run aims for. It is the user's `gradient_cosine`, unless rounding
  // alone takes more than half of the 1 - `gradient_cosine` that the user allows. In that case it
  // is lower.
  double Target() const;
  // Returns the relative error that the budgets may leave. In the warm-up only checks use the
  // budgets, so the first tolerance there is a loose one.
  double Tolerance(const Stages& stages, ClipKind kind) const;
  // Returns whether the checks allow the dense warm-up to end. They do if there has been no check,
  // or if the last one reached its target and no measurement of rounding is pending.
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
    kRoundingLoss,  // One minus the cosine that rounding alone gives, as a moving average.
    kFigures
  };
  double Get(Figure figure) const { return figures_.const_data_ptr<double>()[figure]; }
  void Set(Figure figure, double value) { figures_.data_ptr<double>()[figure] = value; }

  const Options& options_;
  Sensitivity sensitivity_;
  at::Tensor figures_;
};

}  // namespace dsv::sparsity
