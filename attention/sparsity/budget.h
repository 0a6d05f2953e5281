// Each head's density, from its mass curve, and whether it runs dense.

#pragma once

#include <span>
#include <vector>

#include "attention/sparsity/density.h"

namespace dsv::sparsity {

struct HeadBudget {
  double density = 1;
  bool dense = true;

  double KeptMass(const MassCurve& curve) const { return dense ? 1 : curve.At(density); }
  bool operator==(const HeadBudget&) const = default;
};

// The densities that a sparse head may have. If there are none, every head runs dense.
struct SparseRange {
  double least = 0;
  double most = 1;  // At 1, no head runs dense.
};

// Spends `mean_density` where it keeps the most mass; a dense head costs 1. The mean is exceeded
// only if it is below `range.least`, or the range is empty.
std::vector<HeadBudget> SpendBudget(std::span<const MassCurve> curves, double mean_density,
                                    SparseRange range);

// Gives each head the least density that keeps `mass`.
std::vector<HeadBudget> KeepMass(std::span<const MassCurve> curves, double mass, SparseRange range);

}  // namespace dsv::sparsity
