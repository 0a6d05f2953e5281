#pragma once

#include <absl/status/status.h>

#include "common/system/subprocess.h"

namespace dsv::client {

// From now on SIGINT, SIGTERM and SIGHUP are counted instead of ending the process. SIGPIPE is
// ignored: in `dsv train | tee log`, Ctrl-C ends tee before the checkpoint has been written.
void CatchInterrupts();

// Returns the number of those signals so far. One asks for an orderly stop, and a second for an
// immediate one.
int InterruptCount();

// Returns the CANCELLED status that reports an interrupt.
absl::Status Interrupted();

// Runs one of DSV's helper programs to its end, and passes interrupts on to it. The helper prints
// its own errors, so its exit codes 1 and 2 become statuses with no message.
absl::Status RunHelper(const SpawnOptions& command);

}  // namespace dsv::client
