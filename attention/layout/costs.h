// What dense and sparse attention cost on a device.

#pragma once

#include <cstdint>
#include <optional>

namespace dsv::layout {

// Forward and backward together, for one head. A pair is a query and a key.
struct Costs {
  double dense_seconds_per_pair = 0;
  double sparse_seconds_per_pair = 0;     // For each pair attended to.
  double selection_seconds_per_pair = 0;  // For each pair, whatever the density.
  double sparse_seconds_per_query = 0;
  // What a part of a head pays however few its queries; the costs above include it once.
  double sparse_seconds_per_key = 0;

  // `density` is absent for a dense head.
  double HeadSeconds(int64_t tokens, std::optional<double> density) const;
  // The density at which a sparse head costs what a dense one does, rounded down; below 1.
  double BreakEvenDensity(int64_t tokens) const;
  bool operator==(const Costs&) const = default;
};

}  // namespace dsv::layout
