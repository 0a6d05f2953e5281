// A user's program runs under a guard, which is another process of dsv-worker. The guard adopts
// every process that the program leaves behind, even one that has detached itself, and kills them
// all when the program ends or the daemon dies. It then exits as the program did.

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
// The exit code if the program could not be started. A shell uses it for the same.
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
  std::optional<Account> account;                  // Absent: the daemon's own.
};

// How the daemon starts a guard. The program inherits the guard's descriptors.
SpawnOptions GuardCommand(const GuardedProgram& program);

// If this process was started by GuardCommand, this call is the guard and does not return.
void RunGuardIfAsked(int argc, char** argv);

}  // namespace dsv::daemon
