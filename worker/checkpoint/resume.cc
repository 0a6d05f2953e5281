#include "worker/checkpoint/resume.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "worker/engine/agreement.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

std::string DescribeModel(const ModelShape& shape, const v1::JobSpec& job) {
  const model::LoraOptions lora = LoraOf(job, shape);
  return absl::StrFormat(
      "%d blocks, %d heads of %d, ffn_dim %d, patch %dx%dx%d, %d channels, text of width %d, %s "
      "%s, "
      "%s%s",
      shape.blocks, shape.heads, shape.head_dim, shape.ffn_dim, shape.patch[0], shape.patch[1],
      shape.patch[2], shape.channels, shape.text_dim, shape.family,
      shape.image_to_video ? "from images" : "from text",
      job.model().has_experts() ? absl::StrCat("experts: ", job.model().experts(), ", ") : "",
      lora.rank == 0 ? "no LoRA"
                     : absl::StrCat("LoRA of rank ", lora.rank, " and scale ", lora.scale, " on ",
                                    absl::StrJoin(lora.layers, " ")));
}

}  // namespace

std::optional<Checkpoint> FindCheckpoint(const v1::RankAssignment& assignment, const Mesh& mesh,
                                         const std::function<void(const std::string&)>& warn) {
  std::optional<std::string> passing_fault;
  std::string newest_fault;
  for (const std::string& folder : assignment.checkpoints()) {
    // Try twice, so that a brief outage of the storage is not mistaken for damage.
    for (const bool last_look : {false, true}) {
      try {
        return Checkpoint(folder, mesh.job);
      } catch (const JobError& error) {
        RunOnAllOrNone(mesh.job, [&] {
          OrThrow(CheckAttemptFolder(assignment.attempt_folder(), assignment.folder_token()));
        });
        if (!last_look) continue;
        warn(absl::StrCat("passing over a checkpoint that cannot be used: ", error.what()));
        if (error.transient()) passing_fault = error.what();
        if (newest_fault.empty()) newest_fault = error.what();
      }
    }
  }
  // Fail on a transient error, since a retry may read the checkpoint and so lose no progress.
  if (passing_fault) throw JobError(*passing_fault, /*transient=*/true);
  if (!newest_fault.empty()) {
    throw JobError(absl::StrCat("none of the run's checkpoints is intact: ", newest_fault,
                                ". Put one back and resume the job, or choose another output"));
  }

  const v1::JobSpec& job = assignment.spec();
  if (job.checkpoint().resume_from().empty()) return std::nullopt;
  Checkpoint checkpoint(job.checkpoint().resume_from(), mesh.job);
  if (checkpoint.state().step() >= job.steps()) {
    throw JobError(absl::StrCat("steps is ", job.steps(), "; allowed: more than the ",
                                checkpoint.state().step(),
                                " that checkpoint.resume_from has already taken"));
  }
  return checkpoint;
}

JobData OpenData(const v1::RankAssignment& assignment, const std::optional<Checkpoint>& checkpoint,
                 const Mesh& mesh) {
  const v1::JobSpec& job = assignment.spec();
  const bool pinned =
      checkpoint && !assignment.checkpoints().empty() && !job.checkpoint().allow_changed_inputs();
  std::string version = pinned ? checkpoint->state().data().fingerprint() : "";
  // Checkpoints of release 0.1.0 have no data fingerprint. `dsv prepare` keeps that release's
  // manifest under this all-zero version.
  if (pinned && version.empty()) version = "000000000000000000000000";
  JobData data = OrThrow(ReadJobData(job, version));
  // Use rank 0's version, since `dsv prepare` may publish a new one while the ranks start.
  const std::string agreed = mesh.job.BroadcastBytes(data.summary.fingerprint, 0);
  if (data.summary.fingerprint != agreed) data = OrThrow(ReadJobData(job, agreed));
  if (data.summary.fingerprint != agreed) {
    throw JobError("the ranks see different data at one path", /*transient=*/true);
  }
  return data;
}

void CheckSameModel(const Checkpoint& checkpoint, const RankModelOptions& model) {
  const std::string stored = DescribeModel(checkpoint.shape(), checkpoint.state().job());
  const std::string wanted = DescribeModel(model.shape, model.job);
  if (stored != wanted || checkpoint.shape() != model.shape) {
    throw JobError(
        absl::StrCat("the checkpoint's model (", stored, ") is not this job's (", wanted, ")"));
  }
}

void CheckSameData(const Checkpoint& checkpoint, const v1::JobSpec& job, const JobData& data,
                   bool same_run) {
  const std::string& before = checkpoint.state().data().fingerprint();
  if (before.empty() || before == data.summary.fingerprint ||
      job.checkpoint().allow_changed_inputs()) {
    return;
  }
  const auto folders = [](const v1::JobSpec& spec) {
    return absl::StrJoin(DatasetsOf(spec), ", ",
                         [](std::string* text, const auto& each) { text->append(each.data()); });
  };
  const auto seems_moved = [](const v1::DatasetSpec& from, const v1::DatasetSpec& to) {
    std::error_code error;
    return !PathExists(from.data()) || std::filesystem::equivalent(from.data(), to.data(), error);
  };
  const v1::JobSpec& earlier = checkpoint.state().job();
  if (folders(earlier) != folders(job) &&
      !(same_run && std::ranges::equal(DatasetsOf(earlier), DatasetsOf(job), seems_moved))) {
    return;
  }
  throw JobError(absl::StrCat("the data in ", folders(job), " has changed since the checkpoint of ",
                              "step ", checkpoint.state().step(),
                              "; set checkpoint.allow_changed_inputs to resume on it as it is"));
}

std::vector<v1::SettingChange> ChangesSince(const Checkpoint& checkpoint,
                                            const v1::JobSpec& submitted, const v1::JobSpec& job) {
  v1::JobSpec before = checkpoint.state().job();
  FillJobDefaults(before);
  const std::vector<v1::SettingChange> asked = ChangedSettings(before, submitted);
  std::vector<v1::SettingChange> changes = ChangedSettings(before, job);
  std::erase_if(changes, [&](const v1::SettingChange& change) {
    const std::string& key = change.key();
    // An older checkpoint may omit the model's sizes. That does not mean that they have changed.
    return (key.starts_with("model.") && change.before().empty()) ||
           std::ranges::count(asked, key, &v1::SettingChange::key) == 0;
  });
  return changes;
}

}  // namespace dsv::trainer
