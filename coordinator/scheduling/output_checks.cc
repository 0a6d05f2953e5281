#include "coordinator/scheduling/output_checks.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "common/job/program.h"
#include "common/job/proto_json.h"
#include "common/run/run_layout.h"
#include "common/run/run_locks.h"
#include "common/run/sound_checkpoint.h"
#include "common/system/files.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"
#include "dsv/v1/checkpoint.pb.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr char kResumeFrom[] = "checkpoint.resume_from";

absl::Status Refuse(const std::string& key, const std::string& value, absl::string_view cause) {
  return Invalid(Printable(absl::StrCat(key, " is ", value, ": ", cause)));
}

absl::Status CheckCanWrite(const std::string& output) {
  DSV_RETURN_IF_ERROR(CheckOutputName(output));
  fs::path existing = output;
  for (std::error_code error; !fs::exists(existing, error) && existing.has_relative_path();) {
    if (error) return Refuse("output", output, error.message());
    existing = existing.parent_path();
  }
  // The trailing slash makes `access` fail if the path is a file.
  if (access((existing / "").c_str(), W_OK) == 0) return absl::OkStatus();
  return Refuse("output", output, FileError("write in", existing).message());
}

// Resolves `resume_from` to a fixed checkpoint. A run's `checkpoint` link changes as that run
// trains, but every attempt of this job must start from the same weights.
absl::StatusOr<fs::path> PinCheckpoint(const v1::JobSpec& spec) {
  const std::string& given = spec.checkpoint().resume_from();
  if (access((given + "/").c_str(), R_OK) != 0) {
    return Refuse(kResumeFrom, given, FileError("read", given).message());
  }
  // A run that continues in its own folder never goes back, and the loss of a user's own script may
  // be meant to rise.
  if (std::error_code ignored; IsProgram(spec) || fs::equivalent(given, spec.output(), ignored)) {
    return ResolveCheckpoint(given);
  }
  DSV_ASSIGN_OR_RETURN(const CheckpointChoice choice, ResolveSoundCheckpoint(given));
  return choice.path;
}

// Like PinCheckpoint, for LoRA files whose paths go through a `checkpoint` link.
void PinLoraFiles(v1::JobSpec& spec) {
  v1::LoraSpec& lora = *spec.mutable_lora();
  for (std::string* file : {lora.mutable_start_from(), lora.mutable_start_from_low_noise(),
                            lora.mutable_helper(), lora.mutable_helper_low_noise()}) {
    if (file->empty()) continue;
    const fs::path real = FollowLinks(*file).value_or(*file);
    if (EnclosingCheckpoint(real)) *file = real;
  }
}

// This reads only the step. The ranks check the tensors.
absl::StatusOr<int64_t> ReadStep(const fs::path& checkpoint) {
  constexpr size_t kMaxBytes = 16 << 20;
  const absl::StatusOr<std::string> state = ReadFile(checkpoint / "state.json", kMaxBytes);
  if (!state.ok() || access((checkpoint / "checkpoint.json").c_str(), R_OK) != 0) {
    return Refuse(kResumeFrom, checkpoint,
                  "it is neither a checkpoint nor the folder of a run that has one");
  }
  v1::CheckpointState parsed;
  const absl::Status status = JsonToMessage(*state, parsed);
  if (status.ok()) return parsed.step();
  return Refuse(kResumeFrom, checkpoint, absl::StrCat("state.json: ", status.message()));
}

// Refuses a folder that holds checkpoints, or metrics that DSV did not write. DSV's own steps
// without a checkpoint are allowed, and are moved aside when the job starts.
absl::Status CheckNothingToLose(const std::string& output, const RunContents& run) {
  std::error_code error;
  const bool foreign_steps =
      !run.has_attempts && fs::file_size(fs::path(output) / kMetricsFileName, error) > 0 && !error;
  if (run.checkpoints.empty() && !run.linked_step && !foreign_steps) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat("output is ", Printable(output),
                   ", which holds an earlier run; choose another folder, or resume that run "
                   "with checkpoint.resume_from"));
}

absl::Status CheckResumesFromNewest(const std::string& output, const RunContents& run,
                                    int64_t step) {
  if (step >= run.linked_step.value_or(run.checkpoints.back().step)) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(kResumeFrom, " is step ", step, " of ", Printable(output),
                   ", which has reached step ", run.checkpoints.back().step,
                   "; choose another output to branch off there, or resume from its `checkpoint`"));
}

}  // namespace

absl::Status CheckStartAndOutput(Candidate& candidate) {
  JobRecord& record = candidate.record;
  v1::JobSpec& spec = *record.mutable_job()->mutable_spec();
  const std::string& output = spec.output();
  RunContents run;
  if (!output.empty()) {
    DSV_RETURN_IF_ERROR(CheckCanWrite(output));
    DSV_ASSIGN_OR_RETURN(const fs::path real, FollowLinks(output));
    absl::StatusOr<RunContents> contents = ReadRunFolder(output);
    if (!contents.ok()) return Refuse("output", output, contents.status().message());
    run = *std::move(contents);
    record.set_real_output(real);
    record.set_previous_owner(run.owner);
    record.set_earlier_attempts(run.last_attempt);
    candidate.objection = CheckNothingToLose(output, run);
    candidate.output_in_use = IsAttemptClaimed(AttemptPath(output, run.owner_attempt));
  }
  PinLoraFiles(spec);
  if (spec.checkpoint().resume_from().empty()) return absl::OkStatus();

  DSV_ASSIGN_OR_RETURN(const fs::path start, PinCheckpoint(spec));
  spec.mutable_checkpoint()->set_resume_from(start);
  const bool inside =
      !output.empty() && IsWithin(FollowLinks(start).value_or(start), record.real_output());
  // In the job's own folder, the ranks skip a damaged checkpoint, so we need not read it here.
  const bool has_fallback = inside && StepOfCheckpoint(start) && !run.checkpoints.empty();
  int64_t step = 0;
  if (has_fallback) {
    candidate.objection = CheckResumesFromNewest(output, run, StepOfCheckpoint(start).value_or(0));
    // If the `checkpoint` link has not reached the last checkpoint, count one step fewer. This
    // admits a job that only completes the link and the metrics.
    step = run.checkpoints.back().step - (run.linked_step != run.checkpoints.back().step);
    if (spec.steps() <= step) step = run.checkpoints.back().step;
  } else {
    if (inside && run.checkpoints.empty()) candidate.objection = absl::OkStatus();
    // The script chooses its checkpoint's contents, so we take the step from the folder's name.
    const std::optional<int64_t> named = IsProgram(spec) ? StepOfCheckpoint(start) : std::nullopt;
    DSV_ASSIGN_OR_RETURN(step, named ? absl::StatusOr<int64_t>(*named) : ReadStep(start));
  }
  // A user's script may have work left after its last step, so it may resume at that step.
  if (spec.steps() + IsProgram(spec) > step || !candidate.objection.ok()) return absl::OkStatus();
  return Invalid("steps is ", spec.steps(), "; allowed: more than the ", step, " that ",
                 kResumeFrom, " has already taken");
}

}  // namespace dsv::coordinator
