#include "common/run/sound_checkpoint.h"

#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/run/run_judge.h"
#include "common/run/run_layout.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"

namespace dsv {

absl::StatusOr<CheckpointChoice> ResolveSoundCheckpoint(const std::filesystem::path& path) {
  const std::vector<StoredCheckpoint> checkpoints =
      ReadRunFolder(path).value_or(RunContents()).checkpoints;
  if (checkpoints.empty()) return CheckpointChoice{ResolveCheckpoint(path)};
  RunJudge judge;
  DSV_RETURN_IF_ERROR(judge.CatchUp(path));
  const std::vector<Verdict> verdicts = judge.Judge(checkpoints);
  const StoredCheckpoint& newest = checkpoints.back();
  // A high loss or a skipped update, in a checkpoint's step or the next, makes that checkpoint
  // unsound. That alone is no divergence, so we also look at any steps that follow.
  const int64_t later_step = newest.step + 2;
  const bool is_healthy_later = later_step <= judge.last_step()
                                    ? judge.Judge({{.step = later_step}})[0].sound
                                    : judge.divergence().empty();
  if (verdicts.back().sound || is_healthy_later) return CheckpointChoice{newest.path};

  std::optional<size_t> chosen = FindBest(verdicts);
  for (size_t index = verdicts.size(); !chosen && index-- > 0;) {
    if (verdicts[index].sound) chosen = index;
  }
  const std::string trouble =
      absl::StrCat("the run in ", Printable(path.string()),
                   " had diverged by its newest checkpoint, step ", newest.step);
  const std::string advice = absl::StrCat("; to use step ", newest.step, " anyway, name ",
                                          Printable(newest.path.string()));
  if (!chosen) {
    return absl::FailedPreconditionError(
        absl::StrCat(trouble, ", and has no sound checkpoint", advice));
  }
  return CheckpointChoice{
      checkpoints[*chosen].path,
      absl::StrCat(trouble, ", so step ", checkpoints[*chosen].step, " is used", advice)};
}

}  // namespace dsv
