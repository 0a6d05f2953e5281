#pragma once

#include <cstdint>
#include <vector>

namespace dsv::coordinator {

// Which of a run's checkpoints stay.
struct Retention {
  int keep = 1;
  int64_t every_steps = 1;
  int64_t last_step = 0;

  // For `steps`, ascending. The newest stays, and so do the `keep` newest milestones: those on the
  // job's schedule. Others, as from a pause, only make up the number.
  std::vector<bool> Kept(const std::vector<int64_t>& steps) const;
};

}  // namespace dsv::coordinator
