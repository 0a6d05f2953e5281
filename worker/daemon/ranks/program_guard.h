// A user's training program runs under a guard, which is a separate dsv-worker process. The guard
// adopts every process that the program leaves behind, even a detached one, and kills them all when
// the program ends or the daemon dies. The guard then exits with the program's status.

#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/system/subprocess.h"

namespace dsv::daemon {

// On this signal the guard kills everything. It passes SIGTERM on to the program's process group.
inline constexpr int kGuardKillSignal = SIGHUP;
// The exit code if the program could not be started, as in a shell.
inline constexpr int kCannotRunCode = 127;

struct Account {
  std::string name;
  uid_t user = 0;
  gid_t group = 0;
  std::string home;
};

struct GuardedProgram {
  std::vector<std::string> command;
  std::string folder;
  std::map<std::string, std::string> environment;  // The program inherits nothing else.
  std::optional<Account> account;  // If unset, the program runs as the daemon's user.
};

// Returns the command that starts a guard. The program inherits the guard's file descriptors.
SpawnOptions GuardCommand(const GuardedProgram& program);

// If GuardCommand started this process, this runs the guard and never returns.
void RunGuardIfAsked(int argc, char** argv);

}  // namespace dsv::daemon
