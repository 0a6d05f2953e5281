// Chooses the user, folder and environment for one rank of a user's own training program.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dsv/v1/trainer.pb.h"
#include "worker/daemon/ranks/program_guard.h"

namespace dsv::daemon {

struct ProgramOptions {
  bool allowed = false;
  std::optional<Account> account;      // If unset, programs run as the daemon's user.
  std::vector<std::string> variables;  // Extra environment variables that programs inherit.
};

// Returns the account that `--program-user` gives by name or id, or nullopt if that is the daemon's
// account. The default is "nobody" if the daemon is root, and otherwise the daemon's user.
absl::StatusOr<std::optional<Account>> ChooseProgramAccount(const std::string& name);

// Creates the folders that the program writes to, and returns the command that starts it.
// `assignment` must include the rendezvous port. `device_variables` select the rank's device.
absl::StatusOr<SpawnOptions> ProgramCommand(
    const ProgramOptions& options, const v1::RankAssignment& assignment,
    const std::map<std::string, std::optional<std::string>>& device_variables);

// Like ProgramCommand, for a recipe (one of DSV's own Python training loops). A recipe is trusted
// like the trainer, so it runs on any worker, with the daemon's user and environment.
absl::StatusOr<SpawnOptions> RecipeCommand(
    const v1::RankAssignment& assignment,
    const std::map<std::string, std::optional<std::string>>& device_variables);

}  // namespace dsv::daemon
