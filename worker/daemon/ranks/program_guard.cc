#include "worker/daemon/ranks/program_guard.h"

#include <grp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/system/files.h"

namespace dsv::daemon {
namespace {

constexpr std::string_view kGuardName = "dsv-guard";
// The program's variables pass through the guard under this prefix. The guard may be root, so a
// job's LD_PRELOAD must not apply to it.
constexpr std::string_view kVariablePrefix = "DSV_GUARDED_";

// The positions of the guard's arguments. Name, user and group are empty to keep the daemon's user.
enum Argument { kFolder = 1, kAccountName, kUser, kGroup, kCommand };

[[noreturn]] void CannotRun(const std::string& what) {
  const char* const reason = std::strerror(errno);
  std::cerr << "cannot " << what << ": " << reason << "\n";
  _exit(kCannotRunCode);
}

void BecomeUser(char** argv) {
  uid_t user = 0;
  gid_t group = 0;
  if (!absl::SimpleAtoi(argv[kUser], &user) || !absl::SimpleAtoi(argv[kGroup], &group) ||
      initgroups(argv[kAccountName], group) != 0 || setgid(group) != 0 || setuid(user) != 0) {
    CannotRun(absl::StrCat("become the user ", argv[kAccountName]));
  }
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  umask(S_IWOTH);  // Allow group writes, so that the coordinator can remove old checkpoints.
}

[[noreturn]] void BecomeProgram(char** argv, pid_t guard) {
  setsid();
  if (*argv[kUser] != '\0') BecomeUser(argv);
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // Set this last, since changing the user clears it.
  if (getppid() != guard) _exit(kCannotRunCode);
  if (chdir(argv[kFolder]) != 0) CannotRun(absl::StrCat("enter ", argv[kFolder]));

  std::vector<char*> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with(kVariablePrefix)) {
      variables.push_back(*entry + kVariablePrefix.size());
    }
  }
  variables.push_back(nullptr);
  environ = variables.data();  // So that the program is looked up in its own PATH.
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvp(argv[kCommand], argv + kCommand);
  CannotRun(absl::StrCat("run ", argv[kCommand]));
}

// A child's process id and group id cannot be reused until the guard reaps it, so killing is safe.
void KillChildren() {
  namespace fs = std::filesystem;
  std::error_code error;
  for (fs::directory_iterator entry("/proc", error); entry != fs::directory_iterator();
       entry.increment(error)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry->path().filename().string(), &pid)) continue;
    const std::string stat = ReadFile(entry->path() / "stat").value_or("");
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    pid_t group = 0;
    if (!(fields >> state >> parent >> group) || parent != getpid()) continue;
    // Killing the whole group at once also catches a process that keeps forking.
    if (group > 1 && group != getpgrp()) kill(-group, SIGKILL);
    kill(pid, SIGKILL);
  }
}

// Returns the program's wait status, once it and all its descendants are gone.
int Watch(pid_t program, const sigset_t& signals) {
  std::optional<int> outcome;
  bool terminated = false;
  for (bool killing = false;;) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal == SIGTERM && !outcome) {
      terminated = true;
      if (kill(-program, SIGTERM) != 0) kill(program, SIGTERM);
    }
    int status = 0;
    pid_t ended = 0;
    while ((ended = waitpid(-1, &status, WNOHANG)) > 0) {
      if (ended == program) outcome = status;
    }
    // Slurm or a reboot can send SIGTERM without the daemon knowing. A program that then saves and
    // exits with code 0 has not finished its work, so report it as killed by SIGTERM.
    if (ended < 0 && outcome)
      return terminated && *outcome == 0 ? W_EXITCODE(0, SIGTERM) : *outcome;
    // When a process dies, the guard inherits its children and wakes up to kill them too.
    killing |= signal == kGuardKillSignal || outcome.has_value();
    if (killing) KillChildren();
  }
}

}  // namespace

SpawnOptions GuardCommand(const GuardedProgram& program) {
  SpawnOptions spawn{.argv = {"/proc/self/exe", std::string(kGuardName), program.folder}};
  if (const std::optional<Account>& account = program.account) {
    spawn.argv.insert(spawn.argv.end(),
                      {account->name, absl::StrCat(account->user), absl::StrCat(account->group)});
  } else {
    spawn.argv.insert(spawn.argv.end(), 3, "");
  }
  spawn.argv.insert(spawn.argv.end(), program.command.begin(), program.command.end());
  for (const auto& [name, value] : program.environment) {
    spawn.environment[std::string(kVariablePrefix) + name] = value;
  }
  return spawn;
}

void RunGuardIfAsked(int argc, char** argv) {
  if (argc <= kCommand + 1 || argv[1] != kGuardName) return;
  ++argv;
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_SETMASK, &signals, nullptr);
  prctl(PR_SET_PDEATHSIG, kGuardKillSignal);
  prctl(PR_SET_NAME, std::string(kGuardName).c_str());
  // The guard has the daemon's environment, which a program of the same user could otherwise read.
  prctl(PR_SET_DUMPABLE, 0);
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) CannotRun("adopt the program's children");
  const pid_t guard = getpid();
  const pid_t program = fork();
  if (program < 0) CannotRun("fork");
  if (program == 0) BecomeProgram(argv, guard);

  const int status = Watch(program, signals);
  if (WIFSIGNALED(status)) {
    sigdelset(&signals, WTERMSIG(status));
    std::signal(WTERMSIG(status), SIG_DFL);
    sigprocmask(SIG_SETMASK, &signals, nullptr);
    raise(WTERMSIG(status));
  }
  _exit(WEXITSTATUS(status));
}

}  // namespace dsv::daemon
