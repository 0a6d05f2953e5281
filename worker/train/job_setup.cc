#include "worker/train/job_setup.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"
#include "common/run/run_layout.h"
#include "models/model_use.h"
#include "worker/checkpoint/job_weights.h"
#include "worker/data/sample_order.h"
#include "worker/engine/agreement.h"
#include "worker/engine/rank_memory.h"
#include "worker/io/errors.h"
#include "worker/sample/sampler.h"

namespace dsv::trainer {
namespace {

using Warn = std::function<void(const std::string&)>;

std::optional<Checkpoint> FindCheckpoint(const v1::RankAssignment& assignment, const Mesh& mesh,
                                         const Warn& warn) {
  std::optional<std::string> passing_fault;
  std::string newest_fault;
  for (const std::string& folder : assignment.checkpoints()) {
    // Storage that is away for a moment must not pass for damage, so it is looked at twice.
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
  // Starting again would throw away work that the next attempt may be able to read.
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

// A user who names other folders wants other data. But if the contents have changed under the same
// names, or differ at the place that the run's data seems to have moved to, it may be an accident.
void CheckSameData(const Checkpoint& checkpoint, const JobSetup& setup, bool same_run) {
  const v1::JobSpec& job = setup.model.job;
  const std::string& before = checkpoint.state().data().fingerprint();
  if (before.empty() || before == setup.data.summary.fingerprint ||
      job.checkpoint().allow_changed_inputs()) {
    return;
  }
  const auto folders = [](const v1::JobSpec& spec) {
    return absl::StrJoin(DatasetsOf(spec), ", ",
                         [](std::string* text, const auto& each) { text->append(each.data()); });
  };
  const auto seems_moved = [](const v1::DatasetSpec& from, const v1::DatasetSpec& to) {
    std::error_code error;
    return !std::filesystem::exists(from.data(), error) ||
           std::filesystem::equivalent(from.data(), to.data(), error);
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

void CheckSameModel(const Checkpoint& checkpoint, const RankModelOptions& model) {
  const std::string stored = DescribeModel(checkpoint.shape(), checkpoint.state().job());
  const std::string wanted = DescribeModel(model.shape, model.job);
  if (stored != wanted || checkpoint.shape() != model.shape) {
    throw JobError(
        absl::StrCat("the checkpoint's model (", stored, ") is not this job's (", wanted, ")"));
  }
}

void WarnOfPoorFit(const JobSetup& setup, const Warn& warn) {
  const ModelShape& shape = setup.model.shape;
  int64_t clips = 0, uneven = 0;
  for (const auto& [cells, count] : setup.data.summary.buckets) {
    clips += count;
    if (cells.frames % shape.patch[0] != 0 || cells.height % shape.patch[1] != 0 ||
        cells.width % shape.patch[2] != 0) {
      uneven += count;
    }
  }
  if (uneven > 0) {
    warn(absl::StrFormat(
        "patches of %dx%dx%d do not divide %d of %d clips: a longer side loses its end, and a "
        "shorter one repeats it",
        shape.patch[0], shape.patch[1], shape.patch[2], uneven, clips));
  }
  if (shape.width() < shape.patch_values()) {
    warn(absl::StrCat("the model is ", shape.width(), " wide but a patch holds ",
                      shape.patch_values(),
                      " values, so it cannot learn to remove their noise; "
                      "use a smaller model.patch_size or a wider model"));
  }
  const v1::JobSpec& job = setup.model.job;
  if (const std::string& encoders = setup.data.summary.model;
      !encoders.empty() && job.model().pretrained().empty() && !setup.checkpoint) {
    warn(absl::StrCat("the job starts from random weights; to fine-tune ", encoders,
                      " instead, set model.pretrained, or give `dsv train` --model"));
  }
  const int64_t every_steps = job.validation().every_steps();
  if (setup.data.summary.validation_clips == 0 && every_steps > 0 && every_steps <= job.steps()) {
    warn("the data has no held-out clips, so the job will not validate; `dsv prepare` says why");
  }
}

// A run keeps the order of its data, unless its batch size or the data itself has changed.
int BucketStepsOf(const JobSetup& setup) {
  const v1::TrainingSpec& training = setup.model.job.training();
  if (training.has_bucket_steps()) return training.bucket_steps();
  if (setup.checkpoint) {
    const v1::CheckpointState& earlier = setup.checkpoint->state();
    const std::string& data = earlier.data().fingerprint();
    if (earlier.job().training().batch_size() == training.batch_size() &&
        (data.empty() || data == setup.data.summary.fingerprint)) {
      return std::max(1, earlier.job().training().bucket_steps());
    }
  }
  return UsualBucketSteps(setup.data.summary, training.batch_size());
}

void SettleMesh(JobSetup& setup, const Mesh& mesh, const Warn& warn) {
  RankModelOptions& model = setup.model;
  v1::ParallelSpec& parallel = *model.job.mutable_parallel();
  const MeshShape shape(parallel);
  parallel.set_data_parallel(shape.data_parallel);
  parallel.set_tensor_parallel(shape.tensor_parallel);
  parallel.set_weight_shards(AgreeOnWeightShards(
      {model.job, model.shape, model.max_tokens, setup.data.summary.text_tokens}, mesh));
  if (mesh.RanksPerNode() % shape.tensor_parallel != 0) {
    warn(absl::StrCat("a tensor-parallel group of ", shape.tensor_parallel,
                      " ranks spans nodes, so every layer waits for the links between them; "
                      "choose a parallel.tensor_parallel that divides each node's ranks"));
  }
}

// A key that the checkpoint and the submitted job both leave out is no change, whatever the trainer
// now makes of it. The model's sizes cannot change, and the two may spell them differently.
std::vector<v1::SettingChange> ChangesSince(const Checkpoint& checkpoint,
                                            const v1::JobSpec& submitted, const v1::JobSpec& job) {
  v1::JobSpec before = checkpoint.state().job();
  FillJobDefaults(before);
  const std::vector<v1::SettingChange> asked = ChangedSettings(before, submitted);
  std::vector<v1::SettingChange> changes = ChangedSettings(before, job);
  std::erase_if(changes, [&](const v1::SettingChange& change) {
    const std::string& key = change.key();
    return (key.starts_with("model.") && change.before().empty()) ||
           std::ranges::count(asked, key, &v1::SettingChange::key) == 0;
  });
  return changes;
}

// A job keeps the data that it began with, even if the folders have been prepared again since.
JobData OpenData(const v1::RankAssignment& assignment, const std::optional<Checkpoint>& checkpoint,
                 const Mesh& mesh) {
  const v1::JobSpec& job = assignment.spec();
  const bool pinned =
      checkpoint && !assignment.checkpoints().empty() && !job.checkpoint().allow_changed_inputs();
  std::string version = pinned ? checkpoint->state().data().fingerprint() : "";
  // 0.1.0 stored none. `dsv prepare` keeps that release's manifest under this one.
  if (pinned && version.empty()) version = "000000000000000000000000";
  JobData data = OrThrow(ReadJobData(job, version));
  // A new version may appear while the ranks start.
  const std::string agreed = mesh.job.BroadcastBytes(data.summary.fingerprint, 0);
  if (data.summary.fingerprint != agreed) data = OrThrow(ReadJobData(job, agreed));
  if (data.summary.fingerprint != agreed) {
    throw JobError("the ranks see different data at one path", /*transient=*/true);
  }
  return data;
}

}  // namespace

JobSetup SetUpJob(const v1::RankAssignment& assignment, const Mesh& mesh, const Warn& warn) {
  JobSetup setup{.checkpoint = FindCheckpoint(assignment, mesh, warn)};
  setup.data = OpenData(assignment, setup.checkpoint, mesh);
  RankModelOptions& model = setup.model;
  model.job = assignment.spec();
  *model.job.mutable_model() =
      OrThrow(ResolveModel(model.job.model(), !mesh.device.is_cpu(), setup.data.summary.space));
  model.shape = OrThrow(ShapeForData(model.job.model(), setup.data.summary));
  OrThrow(CheckJobForModel(model.job, model.shape));
  setup.recipe =
      RecipeOf(model.job, model.shape, /*encodes_text=*/!setup.data.summary.model.empty());
  FillSamplerDefaults(setup.recipe, *model.job.mutable_samples());
  model.max_tokens = MaxTokens(model.shape, setup.data.summary);
  if (assignment.has_calibration()) model.calibration = assignment.calibration();
  WarnOfPoorFit(setup, warn);
  const bool resumed = setup.checkpoint.has_value();
  std::ranges::for_each(OrThrow(CheckModelUse(model.job, model.shape, setup.data.summary, resumed)),
                        warn);
  std::ranges::for_each(CheckLoraFiles(model.job, model.shape, resumed), warn);

  if (setup.checkpoint) {
    CheckSameModel(*setup.checkpoint, model);
    CheckSameData(*setup.checkpoint, setup, !assignment.checkpoints().empty());
  }
  model.job.mutable_training()->set_bucket_steps(BucketStepsOf(setup));
  SettleMesh(setup, mesh, warn);
  if (setup.checkpoint)
    setup.changes = ChangesSince(*setup.checkpoint, assignment.spec(), model.job);
  return setup;
}

}  // namespace dsv::trainer
