// The commands that dsv-trainer or a Python module carries out. Those programs parse their own
// arguments, and have their own --help.

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <filesystem>

#include "client/commands/command.h"
#include "client/commands/parameters.h"
#include "client/console.h"
#include "client/local/interrupts.h"
#include "common/job/recipe.h"
#include "common/run/run_judge.h"
#include "common/run/run_layout.h"
#include "common/run/run_locks.h"
#include "common/run/sound_checkpoint.h"
#include "common/run/stored_settings.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

constexpr int kLockTries = 5;

struct {
  rpc::ChannelOptions channel;
  bool best = false;
  std::vector<std::string> others;
} flags;

absl::StatusOr<fs::path> FindNewest(const fs::path& run_or_checkpoint) {
  std::error_code ignored;
  // The second candidate handles a copy of a run that has only its `checkpoint` folder.
  for (const fs::path& folder :
       {ResolveCheckpoint(run_or_checkpoint), run_or_checkpoint / kCheckpointLinkName}) {
    if (fs::exists(folder / "checkpoint.json", ignored)) return fs::canonical(folder, ignored);
  }
  return absl::NotFoundError(run_or_checkpoint.string() +
                             " is neither a checkpoint nor the folder of a run that has one");
}

// Returns the checkpoint that the path means or, with `best`, the best checkpoint of its run. Warns
// if the user names a checkpoint by which training had diverged.
absl::StatusOr<fs::path> ChooseCheckpoint(fs::path run_or_checkpoint, bool best) {
  if (!best) {
    DSV_ASSIGN_OR_RETURN(const CheckpointChoice choice, ResolveSoundCheckpoint(run_or_checkpoint));
    if (!choice.notice.empty()) PrintNotice("warning: " + choice.notice);
    run_or_checkpoint = choice.path;
  }
  DSV_ASSIGN_OR_RETURN(fs::path named, FindNewest(run_or_checkpoint));
  const fs::path run = EnclosingCheckpoint(named) == named
                           ? named.parent_path().parent_path().parent_path().parent_path()
                           : named;
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(run));
  RunJudge judge;
  DSV_RETURN_IF_ERROR(judge.CatchUp(run));
  const std::vector<Verdict> verdicts = judge.Judge(contents.checkpoints);
  const std::optional<size_t> found = FindBest(verdicts);
  if (best && !found) {
    return absl::FailedPreconditionError(
        "--best is given, but no usable checkpoint of " + run.string() +
        " has a validation loss; a run needs held-out clips, and validation.every_steps above 0");
  }
  if (best) {
    PrintNotice(absl::StrFormat("The best checkpoint is step %d, with a validation loss of %.4f.",
                                verdicts[*found].step, *verdicts[*found].validation_loss));
    return contents.checkpoints[*found].path;
  }
  for (size_t index = 0; index < verdicts.size(); ++index) {
    if (verdicts[index].sound || contents.checkpoints[index].path != named) continue;
    PrintNotice(absl::StrCat(
        "warning: the run had diverged, or was skipping its steps, at step ", verdicts[index].step,
        "; ", found ? "--best takes its best checkpoint" : "name an earlier checkpoint"));
  }
  return named;
}

// Job ids have no vowels, so a mistyped folder name is unlikely to be mistaken for an id.
bool IsJobId(const std::string& text) {
  return text.size() == 8 && !PathExists(text) &&
         text.find_first_not_of("bcdfghjkmnpqrstvwxz23456789") == std::string::npos;
}

absl::StatusOr<fs::path> FolderOfJob(const std::string& job_id) {
  DSV_ASSIGN_OR_RETURN(const auto client, Connect(flags.channel));
  DSV_ASSIGN_OR_RETURN(const v1::Job job, client->Get(job_id));
  if (job.checkpoints().empty()) {
    return absl::FailedPreconditionError("job " + job_id + " has no checkpoint yet");
  }
  return job.spec().output();
}

absl::Status RunModule(const std::string& module, const std::vector<std::string>& arguments) {
  DSV_ASSIGN_OR_RETURN(const SpawnOptions command, PythonCommand(module, arguments));
  return RunHelper(command);
}

absl::Status Trial() {
  // The trial runs `dsv train` and `dsv sample`, so it needs this program's path.
  flags.others.insert(flags.others.begin(),
                      "--program=" + FindProgram("dsv").value_or("dsv").string());
  return RunModule("dsv.trials", flags.others);
}

// Runs the command `name` on a checkpoint, using the C++ trainer or Python, whichever wrote it.
absl::Status UseCheckpoint(const std::string& name) {
  std::vector<std::string> arguments = flags.others;
  arguments.insert(arguments.begin(), name);
  UniqueFd lock;  // This stops a running job from deleting the checkpoint while it is being read.
  if (arguments.size() > 1 && !arguments[1].starts_with('-')) {
    fs::path source = arguments[1];
    if (IsJobId(source)) {
      DSV_ASSIGN_OR_RETURN(source, FolderOfJob(source));
    }
    absl::StatusOr<fs::path> checkpoint;
    // Retry, because the job may delete the checkpoint before we have locked it.
    for (int tries = 0; tries < kLockTries && !lock.valid(); ++tries) {
      checkpoint = ChooseCheckpoint(source, flags.best);
      if (checkpoint.ok()) lock = LockCheckpoint(*checkpoint);
    }
    DSV_ASSIGN_OR_RETURN(arguments[1], checkpoint);
    const auto stored = ReadStoredSettings(*checkpoint);
    if (stored && IsRecipe(stored->job())) return RunModule("dsv.recipes", arguments);
  } else if (flags.best) {
    return Invalid("with --best, RUN must come before the other options");
  }
  DSV_ASSIGN_OR_RETURN(const fs::path trainer, FindProgram("dsv-trainer"));
  arguments.insert(arguments.begin(), trainer);
  return RunHelper({.argv = arguments});
}

}  // namespace

std::vector<Command> HelperCommands() {
  std::vector<Parameter> own = ConnectionParameters(flags.channel);
  own.push_back({"--best", &flags.best});
  std::vector<Command> commands = {
      {.name = "trial",
       .summary = "Measure what sparse attention gains and costs on a model",
       .run = Trial},
      {.name = "prepare",
       .summary = "Turn videos and captions into data for training",
       .run = [] { return RunModule("dsv.prepare", flags.others); }},
      {"sample",
       "Generate a video from a run's weights",
       own,
       {},
       [] { return UseCheckpoint("sample"); }},
      {"export", "Write a run's weights for diffusers", own, {}, [] {
         return UseCheckpoint("export");
       }}};
  for (Command& command : commands) command.other_arguments = &flags.others;
  return commands;
}

}  // namespace dsv::client
