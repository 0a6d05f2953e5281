#include "common/system/files.h"

#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>

#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

fs::path FolderOf(const fs::path& path) {
  const fs::path parent = (path.has_filename() ? path : path.parent_path()).parent_path();
  return parent.empty() ? "." : parent;
}

bool IsFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

}  // namespace

void UniqueFd::Reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

absl::Status FileError(std::string_view action, const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error,
                             absl::StrCat("cannot ", std::string(action), " ", path.string()));
}

bool PathExists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

absl::StatusOr<UniqueFd> OpenFile(const fs::path& path, int flags, mode_t mode) {
  UniqueFd file(TEMP_FAILURE_RETRY(open(path.c_str(), flags | O_CLOEXEC, mode)));
  if (!file.valid()) return FileError("open", path);
  return file;
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, size_t max_bytes) {
  DSV_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(path, O_RDONLY));
  std::string contents;
  std::array<char, 1 << 16> buffer;
  while (true) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), buffer.data(), buffer.size()));
    if (count < 0) return FileError("read", path);
    if (count == 0) return contents;
    contents.append(buffer.data(), count);
    if (contents.size() > max_bytes) {
      return Invalid(path.string(), " is too large; allowed: at most ", max_bytes, " bytes");
    }
  }
}

absl::Status ReadAt(const UniqueFd& file, const fs::path& path, int64_t offset, void* into,
                    int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(file.get(), static_cast<char*>(into) + done, bytes - done, offset + done));
    if (count < 0) return FileError("read", path);
    if (count == 0) return Invalid(path.string() + " is cut short");
    done += count;
  }
  return absl::OkStatus();
}

bool WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(fd, bytes.data(), bytes.size()));
    if (count < 0) return false;
    bytes.remove_prefix(count);
  }
  return true;
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view contents, mode_t mode) {
  // The temporary name is random, because writers on other machines may share the folder.
  std::random_device random;
  const fs::path draft =
      FolderOf(path) / absl::StrCat(".", absl::Hex(random()), absl::Hex(random()), ".partial");
  const UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file.valid()) return FileError("write", path);
  const bool written = WriteAll(file.get(), contents) && fsync(file.get()) == 0;
  absl::Status status = written ? RenameDurably(draft, path) : FileError("write", path);
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

absl::Status SyncPath(const fs::path& path) {
  DSV_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(path, O_RDONLY));
  // Some network file systems return EINVAL for a folder, but write its changes through anyway.
  if (fsync(file.get()) != 0 && errno != EINVAL) return FileError("sync", path);
  return absl::OkStatus();
}

absl::Status RenameDurably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return FileError("replace", to);
  return SyncPath(FolderOf(to));
}

absl::Status CreateFolder(const fs::path& path) {
  struct stat found{};
  if (stat(path.c_str(), &found) != 0) {
    // Report the real error here. On a broken mount, mkdir would only say "File exists".
    if (errno != ENOENT && errno != ENOTDIR) return FileError("reach", path);
  } else if (S_ISDIR(found.st_mode)) {
    return absl::OkStatus();
  }
  if (mkdir(path.c_str(), 0777) != 0) {
    absl::Status error = FileError("create the folder", path);
    if (!IsFolder(path)) return error;
  }
  return SyncPath(FolderOf(path));
}

absl::Status CreateFolders(const fs::path& path) {
  const fs::path parent = FolderOf(path);
  const bool missing = access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR);
  if (missing && parent != path) DSV_RETURN_IF_ERROR(CreateFolders(parent));
  return CreateFolder(path);
}

absl::StatusOr<UniqueFd> LockFile(const fs::path& path) {
  DSV_ASSIGN_OR_RETURN(UniqueFd file, OpenFile(path, O_RDWR | O_CREAT));
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) return file;
  if (errno != EWOULDBLOCK) return FileError("lock", path);
  return absl::FailedPreconditionError(absl::StrCat(path.string(), " is held by another process"));
}

}  // namespace dsv
