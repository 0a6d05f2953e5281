#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <sys/types.h>

#include <cstddef>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

// Errors name the path and the system's reason. Nothing here throws.
namespace dsv {

// Owns a file descriptor, or holds -1.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    Reset(other.Release());
    return *this;
  }
  ~UniqueFd() { Reset(); }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }
  void Reset(int fd = -1);

 private:
  int fd_ = -1;
};

// Returns "cannot <action> <path>: <reason>" for the current errno, with the matching status code.
absl::Status FileError(std::string_view action, const std::filesystem::path& path);

// Unlike std::filesystem::exists, this returns false if the path cannot be examined.
bool PathExists(const std::filesystem::path& path);

// Opens with open(2)'s `flags`, and O_CLOEXEC.
absl::StatusOr<UniqueFd> OpenFile(const std::filesystem::path& path, int flags, mode_t mode = 0666);

// NOT_FOUND if there is no such file, and INVALID_ARGUMENT if it holds more than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path,
                                     size_t max_bytes = std::numeric_limits<size_t>::max());

// Reads `bytes` bytes at `offset` of `file`, which is open on `path`. INVALID_ARGUMENT if the file
// ends before that.
absl::Status ReadAt(const UniqueFd& file, const std::filesystem::path& path, int64_t offset,
                    void* into, int64_t bytes);

// Writes all of `bytes`, retrying after short writes and signals. On failure errno says why.
bool WriteAll(int fd, std::string_view bytes);

// Replaces `path`, whose folder must exist. After a crash the file holds either the old contents or
// the new. The umask applies to `mode`.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents,
                                 mode_t mode = 0666);

// Flushes a file's contents, or a folder's entries, to storage.
absl::Status SyncPath(const std::filesystem::path& path);

// Renames a file or folder whose contents are already synced, and makes the new name durable.
absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);

// Creates a folder, durably, unless it exists. It fails if the parent is missing, so it cannot
// bring back a run's folder that was deleted.
absl::Status CreateFolder(const std::filesystem::path& path);
// Like CreateFolder, but also creates missing parents.
absl::Status CreateFolders(const std::filesystem::path& path);

// Holds an exclusive lock on `path`, which it creates, until the descriptor closes or the process
// dies. FAILED_PRECONDITION if the lock is already held.
absl::StatusOr<UniqueFd> LockFile(const std::filesystem::path& path);

}  // namespace dsv
