// When a running model should change its layout, and to what. The coordinator's planner and a
// user's own process both decide by this.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

struct Proposal {
  Layout layout;
  // By block: the current layout's cost and this one's, and what kind of layout a block changes to,
  // which is empty if it stays.
  std::vector<BlockCost> before;
  std::vector<BlockCost> after;
  std::vector<std::string> changes;

  // The share of attention's time that it saves.
  double Gain() const;
};

// Where heads differ by band of noise, times and bytes are means over the bands.
std::vector<BlockCost> PriceLayout(const CostModel& model, const std::vector<BlockLoad>& loads,
                                   const Layout& layout);

// Gives each block its best layout, unless its current one is nearly as good.
Proposal Propose(const CostModel& model, const std::vector<BlockLoad>& loads,
                 const Layout& current);

// What a proposal must gain after `step`, if the layout last changed after `changed_step`. Absent
// while the current layout is too new to replace.
std::optional<double> RequiredGain(std::optional<int64_t> changed_step, int64_t step);

// What it must gain instead of `required`, after one that promised `refuted_gain` measured slower.
double GainAfterRefutation(double required, double refuted_gain);

struct TimedStep {
  int64_t tokens = 0;
  double density = 1;
  double seconds = 0;
};

// How many times as long the steps `after` a change took as those `before` it, if they were clearly
// and consistently slower. Only steps that did the same work are compared, and a few say nothing.
std::optional<double> MeasuredSlowdown(std::span<const TimedStep> before,
                                       std::span<const TimedStep> after);

}  // namespace dsv::layout
