// Each head's density, from its curve, and whether it runs dense.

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

// The densities that a sparse head may have. If there are none, every head runs dense.
struct SparseRange {
  double least = 0;
  double most = 1;  // At 1, no head runs dense.
};

// Spends `mean_density` where it keeps the most; a dense head costs 1. The mean is exceeded
// only if it is below `range.least`, or the range is empty.
std::vector<HeadBudget> SpendBudget(std::span<const KeptCurve> curves, double mean_density,
                                    SparseRange range);

// The least mean density at which the heads keep `mean_kept` on average, or else the most that the
// range allows.
std::vector<HeadBudget> KeepOnAverage(std::span<const KeptCurve> curves, double mean_kept,
                                      SparseRange range);

// Gives each head the least density that keeps `mass`.
std::vector<HeadBudget> KeepMass(std::span<const KeptCurve> curves, double mass, SparseRange range);

}  // namespace dsv::sparsity
