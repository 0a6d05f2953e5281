#include "common/system/subprocess.h"

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <future>
#include <thread>

#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

std::vector<std::string> Environment(const SpawnOptions& options) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!options.environment.contains(name)) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : options.environment) {
    if (value) entries.push_back(absl::StrCat(name, "=", *value));
  }
  return entries;
}

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// This is filled in before the fork, since the child of a threaded process must not allocate.
struct ChildPlan {
  pid_t parent;
  std::vector<char*> argv;
  std::vector<char*> environment;
  // Maps each descriptor in the child to its source. All sources, and `failure`, are numbered above
  // all keys, so dup2 never overwrites one.
  std::map<int, UniqueFd> descriptors;
  UniqueFd failure;  // Receives errno if the program cannot be executed.
};

[[noreturn]] void BecomeChild(const ChildPlan& plan) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != plan.parent) _exit(127);

  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  // The child is in a background process group, so under `stty tostop` printing would stop it.
  std::signal(SIGTTOU, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  if (close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_CLOEXEC) != 0) {
    constexpr long kMostDescriptors = 1 << 16;  // Kernels before 5.11 need a call for each.
    const long limit = std::min(sysconf(_SC_OPEN_MAX), kMostDescriptors);
    for (int fd = STDERR_FILENO + 1; fd < limit; ++fd) fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
  const bool ready = std::ranges::all_of(plan.descriptors, [](const auto& entry) {
    return dup2(entry.second.get(), entry.first) >= 0;
  });
  if (ready) execvpe(plan.argv[0], plan.argv.data(), plan.environment.data());
  const int error = errno;
  WriteAll(plan.failure.get(), {reinterpret_cast<const char*>(&error), sizeof error});
  _exit(127);
}

// Returns the child's pid, or -errno. The kernel sends the parent-death signal when the *thread*
// that forked ends, so each child gets a thread that lives as long as the child.
pid_t Fork(const ChildPlan& plan) {
  std::promise<pid_t> started;
  std::future<pid_t> result = started.get_future();
  std::thread([&plan, started = std::move(started)]() mutable {
    // A child must not run this process's signal handlers before it has reset them.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    const pid_t pid = _Fork();  // Unlike fork, _Fork runs no pthread_atfork handlers.
    if (pid == 0) BecomeChild(plan);
    started.set_value(pid < 0 ? -errno : pid);
    if (siginfo_t info{}; pid > 0) TEMP_FAILURE_RETRY(waitid(P_PID, pid, &info, WEXITED | WNOWAIT));
  }).detach();
  return result.get();
}

absl::StatusOr<UniqueFd> DuplicateAbove(int fd, int floor) {
  UniqueFd copy(fcntl(fd, F_DUPFD_CLOEXEC, floor + 1));
  if (!copy.valid()) return absl::ErrnoToStatus(errno, "cannot pass a descriptor to a child");
  return copy;
}

}  // namespace

std::string ExitStatus::ToString() const {
  if (signal == 0) return absl::StrCat("exited with code ", code);
  return absl::StrCat("was killed by signal ", signal, " (", strsignal(signal), ")");
}

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Spawn(const SpawnOptions& options) {
  if (options.argv.empty()) return Invalid("no program to run");
  std::vector<std::string> argv = options.argv;
  std::vector<std::string> environment = Environment(options);
  ChildPlan plan{getpid(), NullTerminated(argv), NullTerminated(environment)};

  DSV_ASSIGN_OR_RETURN(const UniqueFd null_input, OpenFile("/dev/null", O_RDONLY));
  std::map<int, int> descriptors = options.descriptors;
  descriptors.try_emplace(STDIN_FILENO, null_input.get());
  const int highest = std::max(descriptors.rbegin()->first, STDERR_FILENO);
  for (const auto& [theirs, ours] : descriptors) {
    DSV_ASSIGN_OR_RETURN(plan.descriptors[theirs], DuplicateAbove(ours, highest));
  }
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return FileError("run", argv[0]);
  const UniqueFd failure(ends[0]);
  DSV_ASSIGN_OR_RETURN(plan.failure, DuplicateAbove(UniqueFd(ends[1]).get(), highest));

  const pid_t pid = Fork(plan);
  int error = -pid;
  plan.failure.Reset();

  std::unique_ptr<Subprocess> child(pid < 0 ? nullptr : new Subprocess(pid));
  if (child && TEMP_FAILURE_RETRY(read(failure.get(), &error, sizeof error)) == 0) return child;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot run ", argv[0]));
}

Subprocess::~Subprocess() {
  Signal(SIGKILL);
  Wait();
}

void Subprocess::Signal(int signal) {
  const std::lock_guard lock(mutex_);
  if (!exit_ && kill(-pid_, signal) != 0) kill(pid_, signal);
}

std::optional<ExitStatus> Subprocess::Poll() {
  const std::lock_guard lock(mutex_);
  if (exit_) return exit_;
  siginfo_t info{};
  if (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) {
    exit_ = ExitStatus{.code = -1};  // SIGCHLD is ignored, so the kernel kept no status.
  } else if (info.si_pid != 0) {
    kill(-pid_, SIGKILL);  // Until the child is reaped, its group's id cannot be reused.
    waitpid(pid_, nullptr, 0);
    exit_ = info.si_code == CLD_EXITED ? ExitStatus{.code = info.si_status}
                                       : ExitStatus{.signal = info.si_status};
  }
  return exit_;
}

std::optional<ExitStatus> Subprocess::WaitFor(absl::Duration timeout) {
  constexpr absl::Duration kInterval = absl::Milliseconds(10);
  for (; timeout > absl::ZeroDuration() && !Poll(); timeout -= kInterval) {
    absl::SleepFor(std::min(timeout, kInterval));
  }
  return Poll();
}

ExitStatus Subprocess::Wait() {
  while (true) {
    if (const std::optional<ExitStatus> status = Poll()) return *status;
    siginfo_t info{};
    waitid(P_PID, pid_, &info, WEXITED | WNOWAIT);
  }
}

ExitStatus Subprocess::Terminate(absl::Duration grace) {
  Signal(SIGTERM);
  if (!WaitFor(grace)) Signal(SIGKILL);
  return Wait();
}

}  // namespace dsv
