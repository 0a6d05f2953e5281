#pragma once

#include <absl/status/status.h>

#include <memory>
#include <string>
#include <vector>

#include "client/commands/command.h"

namespace dsv::client {

enum class ExitCode {
  kSuccess = 0,
  kFailure = 1,  // The job, or the work asked for, failed or was cancelled.
  kWrongCall = 2,
  kUnreachable = 3,
  kAccessRefused = 4,
  kInterrupted = 130,
};

ExitCode ExitCodeFor(const absl::Status& status);

// Runs the command that `arguments` (without the program's name) call for, and prints any error.
ExitCode RunCommandLine(const std::vector<std::unique_ptr<Command>>& commands,
                        const std::vector<std::string>& arguments);

}  // namespace dsv::client
