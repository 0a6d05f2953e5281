// Converts between the number of keys that a head selects and the head's density, which is the
// fraction of the visible (unmasked) keys that a query attends to.
//
// Queries select keys in groups, and a group always selects the keys at its queries' own positions.
// The tail approximates the keys that were not selected, with one mean key and value for each run
// of 64 consecutive keys. Each mean counts as one key in the density.

#pragma once

#include <array>
#include <cstdint>

#include "kernels/runs.h"

namespace dsv::sparsity {

// This value, in place of a number of keys, marks a head that runs dense.
inline constexpr int64_t kDenseHead = 0;

// KeyGeometry holds the sizes needed to convert between a density and a number of keys, for one
// clip or, under an attention mask, one segment: a range of queries that all see the same keys,
// such as a causal chunk of frames (see attention/mask/mask.h).
struct KeyGeometry {
  int64_t tokens = 0;  // The number of visible keys.
  int64_t group_size = 0;
  bool tail = true;
  // The number of runs of keys, each of which gives the tail one mean. No run spans two segments,
  // so under an attention mask there may be more runs than this default.
  int64_t runs = kernels::CeilDiv(tokens, kernels::kKeyRun);

  // Returns the largest number of keys that a head can select without exceeding `density`, but at
  // least `group_size`, because a group always selects the keys at its own positions.
  int64_t KeyCount(double density) const;
  // Returns the density of a head that selects `key_count` keys. The result is at most 1.
  double Density(int64_t key_count) const;
  double LeastDensity() const { return Density(KeyCount(0)); }
};

// Says how closely a sparse head matches exact attention at each density. A value is the kept mass
// (the selected keys' total softmax weight), or one minus the output's squared relative error.
struct KeptCurve {
  // The points are at densities from 1/512 to 1, and the density doubles every four points.
  static constexpr int kPoints = 37;
  static double PointDensity(int point);

  // Returns the curve of uniform attention, whose kept mass equals its density.
  static KeptCurve Uniform();

  // Rounds a curve's value to a multiple of 2^-24. Otherwise floating-point error, which varies
  // with the number of ranks, would decide which of two equal heads gets more keys.
  static double Rounded(double share);

  // Returns the curve's value at `density`, interpolated linearly between the points.
  double At(double density) const;
  // Returns the lowest density at which the curve reaches `share`, or 1 if it never does.
  double DensityFor(double share) const;

  std::array<double, kPoints> kept{};
};

}  // namespace dsv::sparsity
