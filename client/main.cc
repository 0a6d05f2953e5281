#include "client/commands/command_line.h"
#include "client/commands/commands.h"
#include "client/commands/plan/plan_command.h"

namespace dsv::client {
namespace {

// In the order in which --help lists them.
std::vector<std::unique_ptr<Command>> AllCommands() {
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(MakeTrainCommand());
  commands.push_back(MakeTrialCommand());
  commands.push_back(MakePrepareCommand());
  commands.push_back(MakeSampleCommand());
  commands.push_back(MakeExportCommand());
  commands.push_back(MakeDashboardCommand());
  commands.push_back(MakeUpCommand());
  commands.push_back(MakeSubmitCommand());
  commands.push_back(MakeListCommand());
  commands.push_back(MakeGetCommand());
  commands.push_back(MakeWatchCommand());
  commands.push_back(MakeLogsCommand());
  commands.push_back(MakeSparsityCommand());
  commands.push_back(MakePauseCommand());
  commands.push_back(MakeResumeCommand());
  commands.push_back(MakeCancelCommand());
  commands.push_back(MakeDeleteCommand());
  commands.push_back(MakeWorkersCommand());
  commands.push_back(MakeDrainCommand());
  commands.push_back(MakeUndrainCommand());
  commands.push_back(MakePlanCommand());
  commands.push_back(MakeDoctorCommand());
  return commands;
}

}  // namespace
}  // namespace dsv::client

int main(int argc, char** argv) {
  return static_cast<int>(
      dsv::client::RunCommandLine(dsv::client::AllCommands(), {argv + 1, argv + argc}));
}
