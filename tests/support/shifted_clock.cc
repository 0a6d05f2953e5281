// Preloaded into a program, this sets its wall clock eight hours on for as long as the file
// $SHIFTED_CLOCK exists. Monotonic clocks are left alone.

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <ctime>

// NOLINTNEXTLINE(readability-*): the C library's own.
extern "C" int clock_gettime(clockid_t clock, timespec* time) {
  if (syscall(SYS_clock_gettime, clock, time) != 0) return -1;
  const int error = errno;
  const char* const file = getenv("SHIFTED_CLOCK");
  if (clock == CLOCK_REALTIME && file != nullptr && access(file, F_OK) == 0) {
    time->tv_sec += 8 * 3600;
  }
  errno = error;
  return 0;
}
