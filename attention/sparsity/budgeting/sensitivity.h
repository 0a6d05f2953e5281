// Sensitivity estimates how much a model's gradient suffers from a given relative error in
// attention's output. The harm is measured by the cosine between the sparse and dense gradients.
//
// Models differ in this by an order of magnitude, and a measurement costs a dense pass, so a run
// has only a few. A Kalman filter makes the most of them. It fits
//
//   log(1 - cosine) = level + exponent * log(error / 0.05) + size's offset + band's offset + noise
//
// where the offsets belong to the clip's kind: its size class, and its band (range) of diffusion
// noise levels; see clip_kind.h. A measurement on one kind therefore also informs the others, with
// less confidence.

#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "attention/sparsity/budgeting/clip_kind.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

// The number of clips of each kind, by ClipKind::index.
using KindCounts = std::array<double, ClipKind::kCount>;

class Sensitivity {
 public:
  Sensitivity();

  // Records that `clips` gave `cosine` when attention's relative error was `error`. `steps` is the
  // number of training steps since the last measurement; the larger it is, the less the earlier
  // measurements count.
  void Add(const KindCounts& clips, double error, double cosine, int64_t steps);

  // Returns the error at which clips of this kind are expected to have a mean cosine of `cosine`.
  // `caution` moves the fit towards a more sensitive model, by that number of standard deviations.
  double ErrorFor(ClipKind kind, double cosine, double caution) const;

  // Returns the tensors that a checkpoint must hold. They are not copies.
  NamedTensors State() const;

 private:
  // All are fp64 on the CPU.
  at::Tensor mean_;        // The level, the exponent, the sizes' offsets and the bands' offsets.
  at::Tensor covariance_;  // The uncertainty of those terms.
  at::Tensor scatter_;     // The variance between one clip and the next.
};

}  // namespace dsv::sparsity
