#include "coordinator/run_folder/checkpoint_files.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "common/run/run_locks.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

// `scp -r` and `cp -rL` turn a symbolic link into a folder. We rename such a folder instead of
// deleting it, because it may hold the only complete copy of a checkpoint, or a user's own files.
absl::Status MoveAsideUnlessLink(const fs::path& path, std::vector<std::string>& warnings) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::exists(status) || fs::is_symlink(status)) return absl::OkStatus();
  fs::path aside;
  for (int number = 1; aside.empty() || fs::exists(aside, error); ++number) {
    aside = absl::StrCat(path.string(), ".copy-", number);
  }
  DSV_RETURN_IF_ERROR(RenameDurably(path, aside));
  warnings.push_back(absl::StrCat(path.string(), " was not a link, as after `scp -r`, and is now ",
                                  aside.filename().string(), "; the run does not need it"));
  return absl::OkStatus();
}

}  // namespace

bool RemoveUnlessInUse(const StoredCheckpoint& checkpoint) {
  if (checkpoint.held || IsCheckpointLocked(checkpoint.path)) return false;
  fs::path doomed = checkpoint.path;
  std::error_code error;
  // Rename the folder before deleting it, so that a half-deleted checkpoint is never loaded.
  if (doomed.extension() != kPartialSuffix) {
    doomed += kPartialSuffix;
    fs::remove_all(doomed, error);
    fs::rename(checkpoint.path, doomed, error);
    if (!error && IsCheckpointLocked(doomed)) {
      fs::rename(doomed, checkpoint.path, error);
      return false;
    }
  }
  if (!error) fs::remove_all(doomed, error);
  if (error) {
    LogWarning("cannot remove a checkpoint",
               {{"path", checkpoint.path.string()}, {"reason", error.message()}});
  }
  return true;
}

absl::Status LinkCheckpoint(const fs::path& run, const std::string& name,
                            const fs::path& checkpoint, std::vector<std::string>& warnings) {
  const fs::path draft = run / absl::StrCat(".", name, ".new");
  unlink(draft.c_str());
  if (symlink(checkpoint.lexically_relative(run).c_str(), draft.c_str()) == 0) {
    DSV_RETURN_IF_ERROR(MoveAsideUnlessLink(run / name, warnings));
    return RenameDurably(draft, run / name);
  }
  // Some mounts of object stores do not support symbolic links, so retrying would not help.
  const bool unsupported = errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP;
  absl::Status error = FileError("make the link", run / name);
  if (!unsupported) return error;
  LogWarning(std::string(error.message()));
  return MoveAsideUnlessLink(run / name, warnings);
}

void UnlinkCheckpoint(const fs::path& run, const std::string& name) {
  std::error_code not_a_link;
  if (fs::read_symlink(run / name, not_a_link).string().starts_with("attempts/")) {
    unlink((run / name).c_str());
  }
}

}  // namespace dsv::coordinator
