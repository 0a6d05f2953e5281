// These functions choose each head's budget, which says whether the head runs dense and, if not,
// what fraction of the keys it attends to (its density). The functions take one curve per head, and
// return one budget per head. A curve gives a score from 0 to 1 at each density, such as the
// fraction of the softmax weight on the selected keys.

#pragma once

#include <span>
#include <vector>

#include "attention/sparsity/density.h"

namespace dsv::sparsity {

struct HeadBudget {
  double density = 1;
  bool dense = true;

  double Kept(const KeptCurve& curve) const { return dense ? 1 : curve.At(density); }
  bool operator==(const HeadBudget&) const = default;
};

// The densities that a sparse head may have. If `least` is above `most`, every head runs dense.
struct SparseRange {
  double least = 0;
  // A head that needs a higher density than `most` runs dense. If `most` is 1, no head does.
  double most = 1;
};

// Returns the budgets that maximise the sum of the heads' scores, at a mean density of
// `mean_density`. A dense head counts as density 1. The mean density exceeds `mean_density` only if
// `range.least` is above `mean_density` or above `range.most`.
std::vector<HeadBudget> SpendBudget(std::span<const KeptCurve> curves, double mean_density,
                                    SparseRange range);

// Returns the budgets with the lowest mean density at which the heads' mean score is `mean_kept`.
// If `mean_kept` is out of reach, the scores are as high as `range` allows.
std::vector<HeadBudget> KeepOnAverage(std::span<const KeptCurve> curves, double mean_kept,
                                      SparseRange range);

// Gives each head the lowest density at which the head's score reaches `mass`.
std::vector<HeadBudget> KeepMass(std::span<const KeptCurve> curves, double mass, SparseRange range);

}  // namespace dsv::sparsity
