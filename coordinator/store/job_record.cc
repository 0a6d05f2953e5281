#include "coordinator/store/job_record.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/job/mesh_shape.h"
#include "common/system/printable.h"
#include "models/presets.h"

namespace dsv::coordinator {

bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

std::string StateName(v1::JobState state) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::JobState_Name(state), "JOB_STATE_"));
}

absl::Status NoSuchJob(const std::string& job_id) {
  constexpr size_t kQuotedBytes = 64;
  return absl::NotFoundError(
      absl::StrCat("there is no job '", Printable(job_id.substr(0, kQuotedBytes)), "'"));
}

const v1::ModelSpec& ModelOf(const JobRecord& record) {
  const bool on_gpu = record.job().spec().scheduling().device() == v1::DEVICE_KIND_GPU;
  return on_gpu ? record.gpu_model() : record.cpu_model();
}

int MinRanks(const v1::JobSpec& spec) {
  return spec.scheduling().has_min_ranks() ? spec.scheduling().min_ranks()
                                           : spec.parallel().ranks();
}

bool IsElastic(const v1::JobSpec& spec) { return MinRanks(spec) < spec.parallel().ranks(); }

v1::JobSpec AttemptSpec(const JobRecord& record) {
  v1::JobSpec spec = record.job().spec();
  *spec.mutable_model() = ModelOf(record);
  spec.mutable_parallel()->MergeFrom(record.job().plan());
  // Drop `min_ranks`, because this attempt's group sizes may be invalid for other numbers of ranks.
  spec.mutable_scheduling()->clear_min_ranks();
  if (record.job().attempt() > 0) {
    spec.mutable_parallel()->set_ranks(record.job().placements_size());
  }
  return spec;
}

std::string AttemptFolder(const JobRecord& record) {
  return absl::StrCat(record.job().spec().output(), "/attempts/",
                      record.earlier_attempts() + record.job().attempt());
}

planner::LayoutShape LayoutShapeOf(const JobRecord& record) {
  // While an attempt is starting, `training` still describes the previous attempt.
  const bool starting = record.has_attempt() && !record.attempt().training();
  if (const v1::TrainingStarted& training = record.job().training();
      training.has_attention() && !starting) {
    const v1::AttentionShape& shape = training.attention();
    return {shape.blocks(), shape.heads(), shape.ranks()};
  }
  const v1::JobSpec spec = AttemptSpec(record);
  return {AttentionBlocks(spec.model()), spec.model().heads(),
          MeshShape(spec.parallel()).context_ranks()};
}

v1::Layout StartingLayout(const JobRecord& record) {
  return planner::InitialLayout(record.job().spec().parallel().layout(), LayoutShapeOf(record));
}

}  // namespace dsv::coordinator
