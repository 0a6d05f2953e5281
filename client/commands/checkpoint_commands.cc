// The commands that hand a run's checkpoint to dsv-trainer.

#include <filesystem>

#include "client/commands/commands.h"
#include "client/local/interrupts.h"
#include "common/install_paths.h"
#include "common/status_macros.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

// Only the coordinator knows which attempts' checkpoints count, and it links to the newest.
absl::StatusOr<fs::path> FindCheckpoint(const fs::path& run_or_checkpoint) {
  std::error_code ignored;
  for (const fs::path& folder : {run_or_checkpoint, run_or_checkpoint / "checkpoint"}) {
    if (fs::exists(folder / "checkpoint.json", ignored)) return fs::canonical(folder, ignored);
  }
  return absl::NotFoundError(run_or_checkpoint.string() +
                             " is neither a checkpoint nor the folder of a run that has one");
}

// The trainer parses the options, and has its own --help.
class CheckpointCommand : public Command {
 public:
  CheckpointCommand(std::string name, std::string summary)
      : name_(std::move(name)), summary_(std::move(summary)) {}

 private:
  Usage Describe() override {
    return {.name = name_, .summary = summary_, .raw_arguments = &arguments_};
  }

  absl::Status Run() override {
    if (!arguments_.empty() && !arguments_.front().starts_with('-')) {
      DSV_ASSIGN_OR_RETURN(arguments_.front(), FindCheckpoint(arguments_.front()));
    }
    DSV_ASSIGN_OR_RETURN(const fs::path trainer, FindProgram("dsv-trainer"));
    arguments_.insert(arguments_.begin(), {trainer.string(), name_});
    return RunHelper({.argv = arguments_});
  }

  const std::string name_;
  const std::string summary_;
  std::vector<std::string> arguments_;
};

}  // namespace

std::unique_ptr<Command> MakeSampleCommand() {
  return std::make_unique<CheckpointCommand>("sample", "Generate a video from a run's weights");
}

std::unique_ptr<Command> MakeExportCommand() {
  return std::make_unique<CheckpointCommand>("export", "Write a run's weights for diffusers");
}

}  // namespace dsv::client
