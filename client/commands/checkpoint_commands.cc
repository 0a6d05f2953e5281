// The commands that hand a run's checkpoint to dsv-trainer.

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "client/commands/commands.h"
#include "client/commands/remote_command.h"
#include "client/local/interrupts.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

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

// Ids have no vowels, so a mistyped folder is hardly ever taken for one.
bool IsJobId(const std::string& text) {
  std::error_code ignored;
  return text.size() == 8 && !fs::exists(text, ignored) &&
         text.find_first_not_of("bcdfghjkmnpqrstvwxz23456789") == std::string::npos;
}

// Takes the options that reach a coordinator out of `arguments`, which the trainer gets.
rpc::ChannelOptions TakeConnection(std::vector<std::string>& arguments) {
  rpc::ChannelOptions channel;
  for (const Parameter& parameter : ConnectionParameters(channel)) {
    const char* variable = std::getenv(parameter.environment_variable.c_str());
    std::optional<std::string> value;
    if (variable != nullptr && *variable != '\0') value = variable;
    const bool flag = std::holds_alternative<bool*>(parameter.target);
    const auto given = std::ranges::find_if(arguments, [&](const std::string& argument) {
      return argument == parameter.name || argument.starts_with(parameter.name + "=");
    });
    if (given != arguments.end()) {
      const bool apart = *given == parameter.name && !flag && given + 1 != arguments.end();
      value = apart ? given[1] : given->substr(given->find('=') + 1);
      arguments.erase(given, given + (apart ? 2 : 1));
    }
    if (!value) continue;
    if (flag) {
      *std::get<bool*>(parameter.target) = *value != "0" && *value != "false";
    } else {
      *std::get<std::string*>(parameter.target) = *value;
    }
  }
  return channel;
}

absl::StatusOr<fs::path> CheckpointOfJob(const std::string& job_id, rpc::ChannelOptions channel) {
  DSV_ASSIGN_OR_RETURN(const auto client, Connect(std::move(channel)));
  DSV_ASSIGN_OR_RETURN(const v1::Job job, client->Get(job_id));
  if (job.checkpoints().empty()) {
    return absl::FailedPreconditionError("job " + job_id + " has no checkpoint yet");
  }
  return FindCheckpoint(job.checkpoints().rbegin()->path());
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
    const rpc::ChannelOptions channel = TakeConnection(arguments_);
    if (!arguments_.empty() && !arguments_.front().starts_with('-')) {
      std::string& run = arguments_.front();
      DSV_ASSIGN_OR_RETURN(run, IsJobId(run) ? CheckpointOfJob(run, channel) : FindCheckpoint(run));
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
