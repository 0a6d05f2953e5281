// Counts what attention ran in a step, and in the whole run.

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
  // Counts one clip in one block. `key_counts` is its dispatch.
  void Add(const sparsity::Controller& controller, const layout::Costs& costs,
           std::span<const int64_t> key_counts, int64_t tokens, int band);
  // Adds up the step's counts over all context-parallel groups, and returns its mean density.
  double EndStep(const ProcessGroup& all, int context_ranks, at::Device device);

  // The time that sparsity has saved, as if one device had done all the work.
  double saved_seconds() const { return run_[kSavedSeconds]; }
  // The share of the run's clips in each band of noise. It is empty unless all had a noise level.
  std::vector<double> BandShares() const;

  sparsity::NamedTensors State() const;
  void LoadState(const sparsity::NamedTensors& state);

 private:
  // The last counts are of clips by band of noise, and the very last of those without a level.
  enum Count { kDensities, kHeads, kSavedSeconds, kFirstBand };
  using Counts = std::array<double, kFirstBand + sparsity::kAnyNoise + 1>;

  Counts step_{};
  Counts run_{};
};

}  // namespace dsv::attention
