#include "coordinator/scheduling/admission.h"

#include <algorithm>

#include "common/data/job_data.h"
#include "common/data/json_fields.h"
#include "common/job/job_key.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/job/sample_size.h"
#include "common/run/stored_settings.h"
#include "common/system/status_macros.h"
#include "coordinator/scheduling/mesh_cache.h"
#include "coordinator/scheduling/output_checks.h"
#include "coordinator/store/job_record.h"
#include "models/model_use.h"
#include "models/presets.h"
#include "models/stored/job_defaults.h"
#include "planner/sizing/job_fit.h"
#include "planner/sizing/memory_model.h"
#include "planner/sizing/mesh_choice.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

// Checks that every path in the job is inside the allowed folders. It finds the path keys by their
// KeyRule, so new keys are covered automatically.
absl::Status ConfinePaths(const PathRoots& roots, const std::vector<JobKey>& keys,
                          google::protobuf::Message& holder) {
  for (const JobKey& key : keys) {
    if (key.is_section()) {
      for (google::protobuf::Message* section : key.MutableSections(holder)) {
        DSV_RETURN_IF_ERROR(ConfinePaths(roots, key.Children(), *section));
      }
    } else if (key.rule().path()) {
      const std::vector<std::string> paths = key.Values(holder);
      holder.GetReflection()->ClearField(&holder, key.field());
      for (const std::string& path : paths) {
        DSV_ASSIGN_OR_RETURN(const std::string confined, roots.Confine(key.name(), path));
        DSV_RETURN_IF_ERROR(key.Assign(confined, holder));
      }
    }
  }
  return absl::OkStatus();
}

// The data's manifest names the model whose encoders are loaded for sampling. That may be a path,
// so it must be inside the allowed folders too.
absl::Status ConfineEncoders(const PathRoots& roots, const std::string& model) {
  constexpr char kKey[] = "the `model` in the data's manifest";
  if (roots.empty() || model.empty()) return absl::OkStatus();
  if (model.starts_with('/') || model.starts_with('~') || model.find("..") != std::string::npos) {
    return roots.Confine(kKey, model).status();
  }
  // A local folder takes precedence over a Hugging Face model of the same name.
  std::error_code error;
  for (const fs::path& folder : {fs::path("/") / model, fs::absolute(model, error)}) {
    if (fs::exists(folder, error)) DSV_RETURN_IF_ERROR(roots.Confine(kKey, folder).status());
  }
  return absl::OkStatus();
}

// Fills in the keys that a job omits: first from the run that it resumes, then from its pretrained
// model, and last from the defaults. Each path is checked against `roots` before it is read.
// Returns the state of the resumed checkpoint, if there is one.
absl::StatusOr<std::optional<v1::CheckpointState>> SettleKeys(const PathRoots& roots,
                                                              v1::JobSpec& spec) {
  DSV_RETURN_IF_ERROR(CheckJobKeys(spec));
  std::optional<v1::CheckpointState> resumed;
  if (const std::string& start = spec.checkpoint().resume_from(); !start.empty()) {
    DSV_ASSIGN_OR_RETURN(const std::string folder, roots.Confine("checkpoint.resume_from", start));
    resumed = ReadStoredSettings(folder);
    if (resumed && IsRecipe(spec) && resumed->job().recipe() != spec.recipe()) {
      return Invalid(
          "recipe is ", spec.recipe(), ", but checkpoint.resume_from is a run of ",
          IsRecipe(resumed->job()) ? resumed->job().recipe() : "the C++ trainer",
          "; to start from its weights, export it and name the result in model.pretrained");
    }
    if (resumed) spec = InheritSettings(resumed->job(), spec);
  }
  DSV_RETURN_IF_ERROR(ConfinePaths(roots, JobKey::TopLevel(), spec));
  ChooseRecipe(spec);
  DSV_RETURN_IF_ERROR(IsRecipe(spec) ? FillRecipeDefaults(spec) : FillPretrainedDefaults(spec));
  DSV_ASSIGN_OR_RETURN(spec, CompleteJobSpec(spec));
  return resumed;
}

// Corrects `epochs` for a change of batch size, since the earlier steps consumed a different number
// of clips than they would now.
void CountEpochsFrom(const v1::CheckpointState& resumed, const Manifest& data, v1::JobSpec& spec) {
  if (!spec.has_epochs()) return;
  const auto offset = static_cast<double>(DrawOffset(resumed, spec));
  spec.set_epochs(std::max(0.0, spec.epochs() - offset / static_cast<double>(data.training_draws)));
}

absl::Status SizeJob(const Manifest& data, const Hardware& hardware, JobRecord& record) {
  const v1::JobSpec& spec = record.job().spec();
  DSV_ASSIGN_OR_RETURN(*record.mutable_cpu_model(), ResolveModel(spec.model(), false, data.space));
  DSV_ASSIGN_OR_RETURN(*record.mutable_gpu_model(), ResolveModel(spec.model(), true, data.space));
  planner::JobSize size{.spec = AttemptSpec(record), .text_tokens = data.text_tokens};
  DSV_ASSIGN_OR_RETURN(size.model, ShapeForData(ModelOf(record), data));
  DSV_RETURN_IF_ERROR(CheckJobForModel(size.spec, size.model));
  // The trainer repeats this check and reports its warnings, so they are dropped here.
  const bool resumed = !spec.checkpoint().resume_from().empty();
  DSV_RETURN_IF_ERROR(CheckModelUse(size.spec, size.model, data, resumed).status());
  DSV_RETURN_IF_ERROR(SampleSize(spec.samples(), {}, data.stride, size.model.patch).status());
  size.tokens = MaxTokens(size.model, data);
  // The default model differs between CPUs and GPUs, so its size may be unknown until the job's
  // device is chosen.
  if (spec.scheduling().device() != v1::DEVICE_KIND_UNSPECIFIED ||
      record.cpu_model().SerializeAsString() == record.gpu_model().SerializeAsString()) {
    // Every queued job keeps this in memory, so it is copied without indentation or spare capacity.
    const std::string config = ParseJson(FamilyOf(size.model).ToConfig(size.model)).dump();
    record.set_model_config(config);
    record.set_max_tokens(size.tokens);
    record.set_text_tokens(size.text_tokens);
  }

  const auto largest = hardware.find(spec.scheduling().device());
  if (largest == hardware.end()) return absl::OkStatus();
  const auto memory_bytes = static_cast<double>(largest->second.memory_bytes);
  if (planner::MeshIsAutomatic(spec)) {
    const planner::MeshOption best = BestMesh(size, largest->second.per_node, memory_bytes);
    if (best.fits) planner::AdoptMesh(best, size.spec);
  }
  *record.mutable_job()->mutable_plan() = size.spec.parallel();
  // A job with `min_ranks` must fit in memory on that many ranks, without the planned groups.
  if (IsElastic(spec)) {
    *size.spec.mutable_parallel() = spec.parallel();
    size.spec.mutable_parallel()->set_ranks(MinRanks(spec));
  }
  DSV_RETURN_IF_ERROR(planner::CheckJobFits(size, memory_bytes));
  const double tensor_bytes = planner::EstimateMemory(size, memory_bytes).total_bytes();
  record.set_rank_memory_bytes(
      static_cast<int64_t>(std::min(tensor_bytes + planner::NcclBytes(size), memory_bytes)));
  return absl::OkStatus();
}

// Only diffusers knows the sizes of a recipe's model, so the ranks check the model and its memory.
absl::Status AdmitRecipe(JobRecord& record) {
  const v1::JobSpec& spec = record.job().spec();
  *record.mutable_cpu_model() = *record.mutable_gpu_model() = spec.model();
  const std::string& student = spec.distill().student();
  if (student.empty() || !spec.checkpoint().resume_from().empty()) return absl::OkStatus();
  const std::optional<v1::CheckpointState> start = ReadStoredSettings(student);
  if (start && IsRecipe(start->job())) return absl::OkStatus();
  return Invalid("distill.student is ", student,
                 "; allowed: a run of a recipe, or one of its checkpoints");
}

}  // namespace

v1::DeviceKind DefaultDevice(const Hardware& hardware) {
  if (hardware.empty()) return v1::DEVICE_KIND_UNSPECIFIED;
  return hardware.contains(v1::DEVICE_KIND_GPU) ? v1::DEVICE_KIND_GPU : v1::DEVICE_KIND_CPU;
}

absl::StatusOr<Candidate> Admit(const v1::JobSpec& submitted, const PathRoots& roots,
                                const Hardware& hardware) {
  if (submitted.ByteSizeLong() > kMaxSpecBytes) {
    return Invalid("the spec is ", submitted.ByteSizeLong(), " bytes; allowed: at most ",
                   kMaxSpecBytes);
  }
  Candidate candidate;
  v1::JobSpec& spec = *candidate.record.mutable_job()->mutable_spec();
  spec = submitted;
  DSV_ASSIGN_OR_RETURN(const std::optional<v1::CheckpointState> resumed, SettleKeys(roots, spec));
  if (spec.scheduling().device() == v1::DEVICE_KIND_UNSPECIFIED) {
    spec.mutable_scheduling()->set_device(DefaultDevice(hardware));
  }

  if (IsProgram(spec)) {
    if (std::error_code error; !fs::is_directory(spec.program().folder(), error)) {
      return Invalid("program.folder is ", spec.program().folder(),
                     "; allowed: a folder that the coordinator and the workers can see");
    }
    DSV_RETURN_IF_ERROR(CheckStartAndOutput(candidate));
    return candidate;
  }
  if (spec.test_links()) {
    if (!spec.output().empty()) {
      return Invalid("output is given, but a job with test_links writes none; remove output");
    }
    // This job trains nothing, but the code that displays jobs expects every job to have a model.
    DSV_ASSIGN_OR_RETURN(*candidate.record.mutable_cpu_model(), ResolveModel(spec.model(), false));
    *candidate.record.mutable_gpu_model() = candidate.record.cpu_model();
    return candidate;
  }
  const absl::StatusOr<Manifest> data = InspectJobData(spec);
  if (!data.ok()) return Invalid(data.status().message());
  if (resumed && resumed->job().training().has_batch_size()) CountEpochsFrom(*resumed, *data, spec);
  DSV_RETURN_IF_ERROR(ResolveEpochs(*data, spec));
  // Distillation loads the text encoder too, for the teacher's negative prompt.
  if (DrawsSamples(spec) || spec.recipe() == "distill") {
    DSV_RETURN_IF_ERROR(ConfineEncoders(roots, data->model));
  }
  DSV_RETURN_IF_ERROR(CheckStartAndOutput(candidate));
  const absl::Status sized =
      IsRecipe(spec) ? AdmitRecipe(candidate.record) : SizeJob(*data, hardware, candidate.record);
  if (absl::IsNotFound(sized)) return Invalid(sized.message());
  DSV_RETURN_IF_ERROR(sized);
  return candidate;
}

}  // namespace dsv::coordinator
