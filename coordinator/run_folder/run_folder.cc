#include "coordinator/run_folder/run_folder.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/status_macros.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr char kMetricsName[] = "metrics.jsonl";
// A folder with a higher number is not an attempt's, and counting on from it could overflow.
constexpr int kMaxAttemptFolder = 1'000'000'000;

}  // namespace

RunFolder::RunFolder(const fs::path& folder)
    : folder_(folder), metrics_(folder / kMetricsName), tensorboard_(folder / "tensorboard") {}

absl::Status RunFolder::AddStep(const v1::StepMetrics& step, absl::Time now) {
  DSV_RETURN_IF_ERROR(metrics_.Append(step));
  return tensorboard_.Append(step, now);
}

absl::Status RunFolder::LinkCheckpoint(const fs::path& checkpoint) {
  DSV_RETURN_IF_ERROR(metrics_.Sync());
  const fs::path draft = folder_ / ".checkpoint.new";
  unlink(draft.c_str());
  if (symlink(checkpoint.lexically_relative(folder_).c_str(), draft.c_str()) != 0) {
    return FileError("make the link", folder_ / "checkpoint");
  }
  return RenameDurably(draft, folder_ / "checkpoint");
}

EarlierRun InspectRunFolder(const fs::path& folder) {
  std::error_code error;
  EarlierRun run;
  const uintmax_t bytes = fs::file_size(folder / kMetricsName, error);
  run.has_steps = !error && bytes > 0;
  for (fs::directory_iterator entry(folder / "attempts", error); entry != fs::directory_iterator();
       entry.increment(error)) {
    int number = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &number) &&
        number < kMaxAttemptFolder) {
      run.last_attempt = std::max(run.last_attempt, number);
    }
  }
  return run;
}

}  // namespace dsv::coordinator
