#include "client/commands/commands.h"
#include "client/local/interrupts.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

// The Python module parses the arguments, and has its own --help.
class PrepareCommand : public Command {
  Usage Describe() override {
    return {.name = "prepare",
            .summary = "Turn videos and captions into data for training",
            .raw_arguments = &arguments_};
  }

  absl::Status Run() override {
    DSV_ASSIGN_OR_RETURN(const SpawnOptions command, PythonCommand("dsv.prepare", arguments_));
    return RunHelper(command);
  }

  std::vector<std::string> arguments_;
};

}  // namespace

std::unique_ptr<Command> MakePrepareCommand() { return std::make_unique<PrepareCommand>(); }

}  // namespace dsv::client
