#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

// What the main functions of the two daemons share.
namespace dsv::rpc {

// Leaves SIGTERM and SIGINT to WaitForStopSignal, ignores those of failed writes, and lifts the
// soft limit on open files. Call it before any thread starts.
void PrepareServerProcess();

// The signal that came, or 0 once `timeout` has passed.
int WaitForStopSignal(absl::Duration timeout);

// Ends the process with `code` after `patience`, in case stopping waits for storage that is frozen.
void ExitAtTheLatest(absl::Duration patience, int code);

// Writes `addresses` as one JSON object, atomically. Does nothing if `path` is empty.
absl::Status WriteAddressFile(const std::string& path,
                              const std::map<std::string, std::string>& addresses);

// Logs an error and returns the process's exit code: 0, 2 for a wrong call, or 1.
int ExitCodeFor(const absl::Status& status);

}  // namespace dsv::rpc
