#pragma once

#include <cstdint>
#include <vector>

#include "common/run/run_judge.h"

namespace dsv::coordinator {

// Decides which of a run's checkpoints to keep. Checkpoints in use are kept regardless.
struct Retention {
  int keep = 1;
  int64_t every_steps = 1;
  int64_t last_step = 0;

  // Keeps the recent checkpoints, the recent undiverged ones, and the best. Pass the oldest first.
  std::vector<bool> Kept(const std::vector<Verdict>& checkpoints) const;
};

}  // namespace dsv::coordinator
