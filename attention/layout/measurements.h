// Uses the timings of recent training steps to find slow ranks, and to measure whether a change of
// layout helped. A layout says which rank computes which heads and queries (see layout.h), and each
// new layout has a higher version number. Lists of steps are oldest first.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace dsv::layout {

struct StepRecord {
  int64_t layout_version = 0;
  bool sparse = false;  // Whether the step ran sparse attention.
  // The mean fraction of the keys that a query attended to.
  double density = 1;
  int64_t tokens = 0;
  double seconds = 0;
  // The time that each rank spent computing attention, not counting waits for other ranks. The list
  // may cover several context-parallel groups, one after another.
  std::vector<double> rank_seconds;
};

// The times measured under one layout. Each time is a median over several steps.
struct MeasuredCost {
  // Each rank's attention compute time. With several context-parallel groups, element i is the
  // maximum over the groups' i-th ranks.
  std::vector<double> rank_seconds;
  double step_seconds = 0;
};

struct MeasuredChange {
  // The times under the previous layout. They are absent if too few steps ran under that layout at
  // about the latest step's density.
  std::optional<MeasuredCost> before;
  MeasuredCost after;
};

// Returns the measured costs under layout `version` and under the previous layout, or nothing until
// enough steps have run. `ranks` is the size of one context-parallel group.
std::optional<MeasuredChange> MeasureChange(std::span<const StepRecord> steps, int64_t version,
                                            int ranks);

// Returns the step time under layout `version` divided by the step time under the previous layout,
// comparing steps with equal token counts and similar density. Returns nothing unless the ratio is
// at least 1.03 and about 90% or more of the compared pairs of steps got slower.
std::optional<double> MeasuredSlowdown(std::span<const StepRecord> steps, int64_t version);

// Returns the timing noise: the median relative difference in attention's time between two steps
// with the same layout, tokens and density. Returns nothing if there are too few such steps.
std::optional<double> MeasureNoise(std::span<const StepRecord> steps);

// Returns `slowdowns`, corrected by the ranks' measured times. A rank's slowdown is its time
// divided by the fastest rank's time for the same work. `expected` has the times predicted from
// `slowdowns`. Steps that differ from `expected` in layout, `sparse` flag or density are ignored.
//
// Only the ratios between ranks' times are used, so neither the clip's size nor a uniform error in
// the cost model matters. A rank's slowdown changes only if the rank was clearly slower (or clearly
// faster) than predicted in at least 80% of the steps.
std::vector<double> CorrectSlowdowns(const std::vector<double>& slowdowns,
                                     const StepRecord& expected, std::span<const StepRecord> steps);

}  // namespace dsv::layout
