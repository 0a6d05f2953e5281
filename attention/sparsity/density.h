// Densities, the key counts that they come to in a clip, and what they keep.

#pragma once

#include <array>
#include <cstdint>

namespace dsv::sparsity {

// The key count of a head that runs dense.
inline constexpr int64_t kDenseHead = 0;

// What turns a density into keys. The tail's pseudo-keys count towards density.
struct KeyGeometry {
  int64_t tokens = 0;
  int64_t group_size = 0;
  bool tail = true;

  // The most keys that fit in `density`, but never fewer than a group's own tokens.
  int64_t KeyCount(double density) const;
  // At most 1.
  double Density(int64_t key_count) const;
  double LeastDensity() const { return Density(KeyCount(0)); }
};

// What a head keeps, against density: the share of its attention mass that lies on its selected
// keys, or one minus its squared error.
struct KeptCurve {
  // Four points to an octave, from 1/512 to 1.
  static constexpr int kPoints = 37;
  static double PointDensity(int point);

  // What attention with no structure gives: mass equal to density.
  static KeptCurve Uniform();

  // Keeps the order of a sum, which follows the rank count, from breaking a tie between heads.
  static double Rounded(double share);

  // Linear between the points.
  double At(double density) const;
  // The least density that keeps `share`; 1 if none does.
  double DensityFor(double share) const;

  std::array<double, kPoints> kept{};
};

}  // namespace dsv::sparsity
