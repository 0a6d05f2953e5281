#include "worker/train/job_setup.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "models/model_use.h"
#include "worker/checkpoint/job_weights.h"
#include "worker/checkpoint/resume.h"
#include "worker/data/sample_order.h"
#include "worker/engine/rank_memory.h"
#include "worker/io/errors.h"
#include "worker/sample/sampler.h"

namespace dsv::trainer {
namespace {

using Warn = std::function<void(const std::string&)>;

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

// A resumed run keeps its data order, unless its batch size or its data has changed.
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
    CheckSameData(*setup.checkpoint, model.job, setup.data, !assignment.checkpoints().empty());
  }
  model.job.mutable_training()->set_bucket_steps(BucketStepsOf(setup));
  SettleMesh(setup, mesh, warn);
  if (setup.checkpoint)
    setup.changes = ChangesSince(*setup.checkpoint, assignment.spec(), model.job);
  return setup;
}

}  // namespace dsv::trainer
