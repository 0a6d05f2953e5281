// Preloaded into a program, this makes the storage under $FAULTY_ROOT fail as network storage does,
// with no need of root. $FAULTY_ORDERS lists files, with colons between. While one of them holds a
// line "KIND PATH", the calls that name something at or below PATH meet that fault:
//
//   dead       ENOTCONN, as when a mount's server has gone
//   full       ENOSPC for what would write
//   read-only  EROFS for the same
//   frozen     they wait until the line has gone
//   slow       they take 100 ms
//   empty      they reach the folder PATH.empty instead, as when a mount is missing
//   nfs        they work, but the file system says that it is NFS

#undef _FORTIFY_SOURCE  // It would define some of these functions inline.

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

namespace {

struct Order {
  std::string kind;
  std::string path;
};

Order OrderFor(const std::string& path) {
  const char* const root = getenv("FAULTY_ROOT");
  const char* const files = getenv("FAULTY_ORDERS");
  if (root == nullptr || files == nullptr || !path.starts_with(root)) return {};
  std::istringstream list(files);
  for (std::string file; std::getline(list, file, ':');) {
    const int fd = static_cast<int>(syscall(SYS_openat, AT_FDCWD, file.c_str(), O_CLOEXEC));
    if (fd < 0) continue;
    std::array<char, 4096> text{};
    const bool was_read = read(fd, text.data(), text.size() - 1) > 0;
    close(fd);
    Order order;
    std::istringstream(text.data()) >> order.kind >> order.path;
    if (was_read && (path + "/").starts_with(order.path + "/")) return order;
  }
  return {};
}

// False, with errno set, if the call is to fail. It may change `path`.
bool Pass(std::string& path, bool writes) {
  Order order = OrderFor(path);
  for (; order.kind == "frozen"; order = OrderFor(path)) usleep(50'000);
  if (order.kind == "slow") usleep(100'000);
  if (order.kind == "empty") path.insert(order.path.size(), ".empty");
  if (order.kind == "dead") {
    errno = ENOTCONN;
  } else if (writes && (order.kind == "full" || order.kind == "read-only")) {
    errno = order.kind == "full" ? ENOSPC : EROFS;
  } else {
    return true;
  }
  return false;
}

template <typename... Rest>
int Call(const char* name, bool writes, std::string path, Rest... rest) {
  if (!Pass(path, writes)) return -1;
  return reinterpret_cast<int (*)(const char*, Rest...)>(dlsym(RTLD_NEXT, name))(path.c_str(),
                                                                                 rest...);
}

int Open(int folder, std::string path, int flags, va_list arguments) {
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(arguments, mode_t) : 0;
  if (!Pass(path, (flags & O_ACCMODE) != O_RDONLY)) return -1;
  return static_cast<int>(syscall(SYS_openat, folder, path.c_str(), flags, mode));
}

}  // namespace

// NOLINTBEGIN(readability-*,cert-dcl50-cpp,modernize-avoid-variadic-functions): the C library's
// own.
extern "C" {

int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const int fd = Open(AT_FDCWD, path, flags, arguments);
  va_end(arguments);
  return fd;
}

int openat(int folder, const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const int fd = Open(folder, path, flags, arguments);
  va_end(arguments);
  return fd;
}

FILE* fopen64(const char* given, const char* mode) {
  std::string path = given;
  if (!Pass(path, *mode != 'r')) return nullptr;
  return reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"))(path.c_str(), mode);
}

int access(const char* path, int mode) { return Call("access", false, path, mode); }
int stat(const char* path, struct stat* found) { return Call("stat", false, path, found); }
int lstat(const char* path, struct stat* found) { return Call("lstat", false, path, found); }
int mkdir(const char* path, mode_t mode) { return Call("mkdir", true, path, mode); }
int unlink(const char* path) { return Call("unlink", false, path); }

int statfs(const char* path, struct statfs* found) {
  const int result = Call("statfs", false, path, found);
  if (result == 0 && OrderFor(path).kind == "nfs") found->f_type = NFS_SUPER_MAGIC;
  return result;
}

int rename(const char* from, const char* to) {
  std::string target = to;
  return Pass(target, true) ? Call("rename", true, from, target.c_str()) : -1;
}

int symlink(const char* target, const char* link) {
  std::string path = link;
  return Pass(path, true) ? symlinkat(target, AT_FDCWD, path.c_str()) : -1;
}

}  // extern "C"
// NOLINTEND(readability-*,cert-dcl50-cpp,modernize-avoid-variadic-functions)
