#include "coordinator/run_folder/retention.h"

#include <algorithm>

namespace dsv::coordinator {

std::vector<bool> Retention::Kept(const std::vector<int64_t>& steps) const {
  std::vector<bool> kept(steps.size());
  int milestones = 0;
  for (size_t index = steps.size(); index-- > 0 && milestones < keep;) {
    kept[index] = steps[index] % every_steps == 0 || steps[index] == last_step;
    milestones += kept[index];
  }
  if (!kept.empty()) kept.back() = true;
  auto room = keep - std::count(kept.begin(), kept.end(), true);
  for (size_t index = steps.size(); index-- > 0 && room > 0;) {
    room -= !kept[index];
    kept[index] = true;
  }
  return kept;
}

}  // namespace dsv::coordinator
