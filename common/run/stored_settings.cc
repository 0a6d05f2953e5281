#include "common/run/stored_settings.h"

#include <vector>

#include "common/job/proto_json.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxStateBytes = 16 << 20;

// Clears the keys that a resumed job must not inherit: the earlier job's devices, the values chosen
// for those devices, and the initial LoRA files, which the checkpoint's weights supersede.
void ClearWhatBelongsToOneJob(v1::JobSpec& job) {
  job.clear_parallel();
  job.clear_scheduling();
  job.mutable_training()->clear_bucket_steps();
  job.mutable_lora()->clear_start_from();
  job.mutable_lora()->clear_start_from_low_noise();
}

// Returns the checkpoint at `start`, then the other checkpoints of its run, newest first. If one is
// damaged, the settings can be read from the next.
std::vector<fs::path> CheckpointsAt(const fs::path& start) {
  std::vector<fs::path> folders = {ResolveCheckpoint(start)};
  if (!StepOfCheckpoint(folders[0])) return folders;
  const fs::path run = folders[0].parent_path().parent_path().parent_path().parent_path();
  const RunContents contents = ReadRunFolder(run).value_or(RunContents());
  for (const StoredCheckpoint& checkpoint : contents.checkpoints) {
    folders.insert(folders.begin() + 1, checkpoint.path);
  }
  return folders;
}

}  // namespace

fs::path SettingsFileOf(const fs::path& checkpoint) {
  fs::path beside = checkpoint.parent_path() / "program.json";
  return PathExists(beside) ? beside : checkpoint / "state.json";
}

std::optional<v1::CheckpointState> ReadStoredSettings(const fs::path& start) {
  for (const fs::path& folder : CheckpointsAt(start)) {
    const absl::StatusOr<std::string> json = ReadFile(SettingsFileOf(folder), kMaxStateBytes);
    v1::CheckpointState state;
    if (json.ok() && JsonToMessage(*json, state).ok()) {
      ClearWhatBelongsToOneJob(*state.mutable_job());
      return state;
    }
  }
  return std::nullopt;
}

int64_t DrawOffset(const v1::CheckpointState& earlier, const v1::JobSpec& job) {
  const int64_t fewer = earlier.job().training().batch_size() - job.training().batch_size();
  return earlier.draw_offset() + earlier.step() * fewer;
}

}  // namespace dsv
