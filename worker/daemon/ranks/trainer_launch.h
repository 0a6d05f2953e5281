#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/system/files.h"
#include "common/system/subprocess.h"
#include "dsv/v1/trainer.pb.h"
#include "worker/daemon/ranks/program_launch.h"
#include "worker/daemon/slots.h"

namespace dsv::daemon {

struct LaunchOptions {
  std::string trainer;  // The path of dsv-trainer.
  std::string address;  // The address at which ranks on other machines reach this machine.
  ProgramOptions programs;
};

// A trainer process that has not been told its assignment yet.
struct LaunchedTrainer {
  std::unique_ptr<Subprocess> process;
  UniqueFd channel;
  UniqueFd output;     // Its stdout and stderr; reads do not block.
  int store_port = 0;  // Set for rank 0.
};

// Starts a trainer, or the user's program, on `slot`. A trainer's rank 0 inherits a listening
// socket for the rendezvous, so its peers can connect at once and never reach an earlier launch of
// the job. A program's rank 0 is given a free port, which it binds itself.
absl::StatusOr<LaunchedTrainer> LaunchTrainer(const LaunchOptions& options, const LocalSlot& slot,
                                              const v1::RankAssignment& assignment);

// Listens on a free port of `address`, and sets `port` to it.
absl::StatusOr<UniqueFd> ListenOnFreePort(const std::string& address, int& port);

}  // namespace dsv::daemon
