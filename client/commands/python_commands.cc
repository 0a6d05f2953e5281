// The commands that a Python module carries out. Each module parses its own arguments, and has its
// own --help.

#include <utility>

#include "client/commands/commands.h"
#include "client/local/interrupts.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

class ModuleCommand : public Command {
 public:
  // The module gets `first_arguments` before the user's.
  ModuleCommand(Usage usage, std::string module, std::vector<std::string> first_arguments = {})
      : usage_(std::move(usage)),
        module_(std::move(module)),
        first_arguments_(std::move(first_arguments)) {
    usage_.raw_arguments = &arguments_;
  }

 private:
  Usage Describe() override { return usage_; }

  absl::Status Run() override {
    arguments_.insert(arguments_.begin(), first_arguments_.begin(), first_arguments_.end());
    DSV_ASSIGN_OR_RETURN(const SpawnOptions command, PythonCommand(module_, arguments_));
    return RunHelper(command);
  }

  Usage usage_;
  const std::string module_;
  const std::vector<std::string> first_arguments_;
  std::vector<std::string> arguments_;
};

}  // namespace

std::unique_ptr<Command> MakePrepareCommand() {
  return std::make_unique<ModuleCommand>(
      Usage{"prepare", "Turn videos and captions into data for training"}, "dsv.prepare");
}

std::unique_ptr<Command> MakeTrialCommand() {
  // A trial runs `dsv train` and `dsv sample`.
  const std::string program = FindProgram("dsv").value_or("dsv");
  return std::make_unique<ModuleCommand>(
      Usage{"trial", "Measure what sparse attention gains and costs on a model"}, "dsv.trials",
      std::vector{"--program=" + program});
}

}  // namespace dsv::client
