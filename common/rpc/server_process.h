#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

// Code that the main functions of dsv-coordinator and dsv-worker share.
namespace dsv::rpc {

// Blocks SIGTERM and SIGINT for WaitForStopSignal, ignores the signals that failed writes raise,
// and raises the soft limit on open files. Call it before any thread starts.
void PrepareServerProcess();

// Returns the signal that arrived, or 0 once `timeout` has passed.
int WaitForStopSignal(absl::Duration timeout);

// Exits the process with `code` after `patience`, in case the shutdown hangs on frozen storage.
void ExitAtTheLatest(absl::Duration patience, int code);

// Writes `addresses` as one JSON object, atomically. Does nothing if `path` is empty.
absl::Status WriteAddressFile(const std::string& path,
                              const std::map<std::string, std::string>& addresses);

// Logs any error, and returns the exit code: 0 for OK, 2 for a usage error, and 1 otherwise.
int ExitCodeFor(const absl::Status& status);

}  // namespace dsv::rpc
