// The coefficients that predict how long the dense and sparse attention kernels take on a device.

#pragma once

#include <cstdint>
#include <optional>

namespace dsv::layout {

// Each time covers one head's forward and backward passes. A pair is one query and one key.
struct Costs {
  double dense_seconds_per_pair = 0;
  double sparse_seconds_per_pair = 0;     // Attention time for each selected pair.
  double selection_seconds_per_pair = 0;  // Key selection time for each pair, selected or not.
  double sparse_seconds_per_query = 0;
  // When a head's queries are split between ranks, each rank spends this time on every key, however
  // few queries the rank has. For an unsplit head, the fields above already include this time.
  double sparse_seconds_per_key = 0;

  // Returns one head's time on a clip of `tokens` tokens with no attention mask. `density` is the
  // fraction of the keys that a query attends to, and is absent for a dense head.
  double HeadSeconds(int64_t tokens, std::optional<double> density) const;
  // Returns the density at which a sparse head takes as long as a dense head, rounded down to a
  // multiple of 1/64. The result is always below 1.
  double BreakEvenDensity(int64_t tokens) const;
  bool operator==(const Costs&) const = default;
};

}  // namespace dsv::layout
