// Tally accumulates the statistics that attention reports. For each training step, Tally finds the
// mean density (the fraction of the unmasked keys that are attended to). Over all steps, Tally sums
// the time that sparsity saved, and counts the clips in each band (range) of noise levels.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/exchange/process_group.h"
#include "attention/layout/costs.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

class Tally {
 public:
  void BeginStep() { step_ = {}; }
  // Counts one clip in one transformer block. `key_counts` is the number of keys that each head
  // selects, as [segments, heads]. A segment is a range of queries that see the same keys (see
  // mask/mask.h). Each segment is weighted by its number of unmasked query-key pairs.
  void Add(const sparsity::Controller& controller, const layout::Costs& costs,
           std::span<const int64_t> key_counts, const mask::Mask& video,
           std::span<const double> noise_levels);
  // Sums the step's counts over all context-parallel groups, and returns the step's mean density.
  double EndStep(const ProcessGroup& all, int context_ranks, at::Device device);

  // Returns the estimated time that sparsity has saved, summed over all steps and all devices.
  double saved_seconds() const { return run_[kSavedSeconds]; }
  // Returns the fraction of the clips in each band, or an empty list if any noise level is unknown.
  std::vector<double> BandShares() const;

  sparsity::NamedTensors State() const;
  void LoadState(const sparsity::NamedTensors& state);

 private:
  // The indices into Counts. The entries that start at kFirstBand count the clips in each band, and
  // the last entry counts the clips with no noise level.
  enum Count { kSparsities, kHeads, kSavedSeconds, kFirstBand };
  using Counts = std::array<double, kFirstBand + sparsity::kAnyNoise + 1>;

  Counts step_{};
  Counts run_{};
};

}  // namespace dsv::attention
