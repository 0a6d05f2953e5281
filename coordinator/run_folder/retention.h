#pragma once

#include <cstdint>
#include <vector>

#include "common/run/run_judge.h"

namespace dsv::coordinator {

// Decides which of a run's checkpoints stay, besides those that are in use.
struct Retention {
  int keep = 1;
  int64_t every_steps = 1;
  int64_t last_step = 0;

  // `checkpoints` are oldest first. The recent ones stay, the recent sound ones, and the best.
  std::vector<bool> Kept(const std::vector<Verdict>& checkpoints) const;
};

}  // namespace dsv::coordinator
