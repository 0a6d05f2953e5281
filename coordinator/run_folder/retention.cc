#include "coordinator/run_folder/retention.h"

#include <algorithm>
#include <set>

namespace dsv::coordinator {
namespace {

// Returns the latest of `steps`, and the `keep` latest that are on the job's checkpoint schedule.
// Unscheduled checkpoints, such as those from a pause, are added only if that gives too few.
std::set<int64_t> Recent(const std::vector<int64_t>& steps, const Retention& rule) {
  std::set<int64_t> recent;
  for (auto step = steps.rbegin(); step != steps.rend() && std::ssize(recent) < rule.keep; ++step) {
    if (*step % rule.every_steps == 0 || *step == rule.last_step) recent.insert(*step);
  }
  if (!steps.empty()) recent.insert(steps.back());
  for (auto step = steps.rbegin(); step != steps.rend() && std::ssize(recent) < rule.keep; ++step) {
    recent.insert(*step);
  }
  return recent;
}

}  // namespace

std::vector<bool> Retention::Kept(const std::vector<Verdict>& checkpoints) const {
  std::vector<int64_t> all;
  std::vector<int64_t> sound;
  int64_t newest_tried = -1;
  for (const Verdict& checkpoint : checkpoints) {
    all.push_back(checkpoint.step);
    if (!checkpoint.sound) continue;
    sound.push_back(checkpoint.step);
    // An untried checkpoint awaits the next step's loss, but the final checkpoint has no next step.
    if (!checkpoint.untried || checkpoint.step == last_step) newest_tried = checkpoint.step;
  }
  std::set<int64_t> staying = Recent(all, *this);
  staying.merge(Recent(sound, *this));
  const bool has_tried = std::ranges::any_of(checkpoints, [&](const Verdict& checkpoint) {
    return checkpoint.sound && !checkpoint.untried && staying.contains(checkpoint.step);
  });
  if (!has_tried) staying.insert(newest_tried);

  std::vector<bool> kept;
  kept.reserve(checkpoints.size());
  for (const Verdict& checkpoint : checkpoints) {
    kept.push_back(checkpoint.best || staying.contains(checkpoint.step));
  }
  return kept;
}

}  // namespace dsv::coordinator
