// When a run compares its sparse gradient with the dense one, and what it concludes: the error in
// attention's output that each kind of clip can bear.
//
// The caller makes the passes. One that never does gets a cautious tolerance.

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

  // `step_speedup` is the time of a dense step over that of a sparse one, which a check costs.
  bool Due(const Stages& stages, double step_speedup) const;
  // Whether the next check should give the sparse kernels every key. That shows how far rounding
  // alone moves the gradient, which no number of keys can undo.
  bool MeasuresRounding() const { return Get(kWantsRounding) != 0; }
  // `error` is what the budgets were expected to leave in attention's output for these clips.
  void Add(const Stages& stages, const KindCounts& clips, double error, double cosine);
  void EndStep();
  void Forget();

  // The cosine that the run holds. It is below the one asked for if rounding alone comes near that.
  double Target() const;
  double Tolerance(ClipKind kind) const;
  // Whether the warm-up may end, as far as the checks are concerned.
  bool Settled() const;

  // The tensors that a checkpoint must hold; they are not copies.
  NamedTensors State() const;

 private:
  enum Figure {
    kChecks,
    kStepsSinceCheck,
    kSparseStepsAtCheck,
    kMissed,  // 1 if the last check was below the target.
    kWantsRounding,
    kRoundingLoss,  // One minus the cosine that rounding alone gives; 0 until it is measured.
    kFigures
  };
  double Get(Figure figure) const { return figures_.const_data_ptr<double>()[figure]; }
  void Set(Figure figure, double value) { figures_.data_ptr<double>()[figure] = value; }

  const Options& options_;
  Sensitivity sensitivity_;
  at::Tensor figures_;
};

}  // namespace dsv::sparsity
