#include "common/run/run_locks.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "common/run/run_layout.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

// Takes an open file description (OFD) lock. Unlike flock(2), such a lock can be tested on NFS
// without write access, and the test never blocks another process.
UniqueFd Lock(const fs::path& path) {
  UniqueFd file = OpenFile(path, O_RDONLY).value_or(UniqueFd());
  struct flock shared = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  if (file.valid()) fcntl(file.get(), F_OFD_SETLK, &shared);
  return file;
}

bool IsLocked(const fs::path& path) {
  const absl::StatusOr<UniqueFd> file = OpenFile(path, O_RDONLY);
  struct flock exclusive = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  return file.ok() && fcntl(file->get(), F_OFD_GETLK, &exclusive) == 0 &&
         exclusive.l_type != F_UNLCK;
}

std::vector<fs::path> FilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (std::error_code ignored; entry->is_regular_file(ignored)) files.push_back(entry->path());
  }
  return files;
}

}  // namespace

UniqueFd ClaimAttempt(const fs::path& attempt) { return Lock(attempt / kAttemptFileName); }

bool IsAttemptClaimed(const fs::path& attempt) { return IsLocked(attempt / kAttemptFileName); }

UniqueFd LockCheckpoint(const fs::path& checkpoint) {
  const std::vector<fs::path> files = FilesIn(checkpoint);
  if (files.empty()) return {};
  UniqueFd lock = Lock(files.front());
  // A checkpoint is renamed before its locks are checked for deletion. So if it still has its name
  // now that we hold the lock, it will not be deleted.
  return access(checkpoint.c_str(), F_OK) == 0 ? std::move(lock) : UniqueFd();
}

bool IsCheckpointLocked(const fs::path& checkpoint) {
  return std::ranges::any_of(FilesIn(checkpoint), IsLocked);
}

}  // namespace dsv
