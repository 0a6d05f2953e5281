#include "common/job/job_spec.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/job/hub_name.h"
#include "common/job/job_key.h"
#include "common/job/mesh_shape.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/job/sample_size.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

using google::protobuf::Message;

void FillDefaults(const v1::JobSpec& spec, const std::vector<JobKey>& keys, Message& holder) {
  for (const JobKey& key : keys) {
    if (key.is_section()) {
      for (Message* section : key.MutableSections(holder)) {
        FillDefaults(spec, key.Children(), *section);
      }
    } else if (key.rule().has_default_value() && key.Values(holder).empty() &&
               TakesUsualDefault(spec, key.name())) {
      // A test checks that every default is valid.
      key.Assign(key.rule().default_value(), holder).IgnoreError();
    }
  }
}

// A client makes paths absolute, and downloads a hub's model, before it submits the job.
absl::Status CheckPathsAreAbsolute(const JobKey& key, const Message& holder) {
  for (const std::string& path : key.Values(holder)) {
    if (path.starts_with('/') || (key.rule().hub_name() && HasFormOfHubName(path))) continue;
    return Invalid(key.name(), " is ", QuoteValue(path), "; allowed: an absolute path");
  }
  return absl::OkStatus();
}

absl::Status CheckKeys(const std::vector<JobKey>& keys, const Message& holder) {
  const google::protobuf::Reflection* reflection = holder.GetReflection();
  if (const auto& unknown = reflection->GetUnknownFields(holder); !unknown.empty()) {
    return Invalid(holder.GetTypeName(), " sets field ", unknown.field(0).number(),
                   ", a key that this release of DSV does not have");
  }
  for (const JobKey& key : keys) {
    DSV_RETURN_IF_ERROR(key.Check(holder));
    if (key.rule().path()) DSV_RETURN_IF_ERROR(CheckPathsAreAbsolute(key, holder));
    if (!key.is_section()) continue;
    for (const Message* section : key.Sections(holder)) {
      DSV_RETURN_IF_ERROR(CheckKeys(key.Children(), *section));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckDatasets(const v1::JobSpec& spec) {
  if (!spec.data().empty() && !spec.datasets().empty()) {
    return Invalid("data and datasets are both given; allowed: one of them");
  }
  const std::vector<v1::DatasetSpec> datasets = DatasetsOf(spec);
  if (std::ranges::any_of(datasets, &std::string::empty, &v1::DatasetSpec::data)) {
    return Invalid(spec.datasets().empty() ? "data" : "datasets.data",
                   " is missing; allowed: the path of a folder written by `dsv prepare`");
  }
  if (std::ranges::any_of(datasets, &v1::DatasetSpec::has_weight) &&
      std::ranges::any_of(datasets, &v1::DatasetSpec::has_repeats)) {
    return Invalid("datasets has both repeats and weights; allowed: one of the two throughout");
  }
  return absl::OkStatus();
}

absl::Status CheckLinkTest(const v1::JobSpec& spec) {
  constexpr int kMostWorkers = 1024;
  if (!spec.data().empty() || !spec.datasets().empty()) {
    return Invalid("test_links is true, and the job trains nothing; allowed: no data");
  }
  if (spec.parallel().ranks() >= 2 && spec.parallel().ranks() <= kMostWorkers)
    return absl::OkStatus();
  return Invalid("parallel.ranks is ", spec.parallel().ranks(), "; allowed with test_links: 2 to ",
                 kMostWorkers);
}

absl::Status CheckElasticRange(const MeshShape& mesh, int32_t min_ranks) {
  if (min_ranks <= mesh.ranks && min_ranks % mesh.rank_multiple == 0) return absl::OkStatus();
  return Invalid("scheduling.min_ranks is ", min_ranks, "; allowed: a multiple of ",
                 mesh.rank_multiple, ", which the groups under `parallel` need, up to ",
                 "parallel.ranks, which is ", mesh.ranks);
}

absl::Status CheckMesh(const MeshShape& mesh) {
  if (mesh.ranks % mesh.data_parallel != 0) {
    return Invalid("parallel.data_parallel is ", mesh.data_parallel,
                   "; allowed: a divisor of parallel.ranks, which is ", mesh.ranks);
  }
  if (mesh.context_ranks() % mesh.tensor_parallel != 0) {
    return Invalid("parallel.tensor_parallel is ", mesh.tensor_parallel,
                   "; allowed: a divisor of parallel.ranks over parallel.data_parallel, which is ",
                   mesh.context_ranks());
  }
  if (mesh.ranks % mesh.weight_shards != 0 || mesh.weight_shards % mesh.tensor_parallel != 0) {
    return Invalid("parallel.weight_shards is ", mesh.weight_shards,
                   "; allowed: a divisor of parallel.ranks, which is ", mesh.ranks,
                   ", that is a multiple of parallel.tensor_parallel, which is ",
                   mesh.tensor_parallel);
  }
  return absl::OkStatus();
}

absl::Status CheckBatches(const MeshShape& mesh, const v1::TrainingSpec& training) {
  if (training.batch_size() < mesh.data_parallel) {
    return Invalid("training.batch_size is ", training.batch_size(),
                   "; allowed: at least parallel.data_parallel, which is ", mesh.data_parallel);
  }
  if (training.micro_batch_size() > training.batch_size()) {
    return Invalid("training.micro_batch_size is ", training.micro_batch_size(),
                   "; allowed: at most training.batch_size, which is ", training.batch_size());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckPatchSize(const v1::ModelSpec& spec) {
  if (spec.patch_size().empty() || spec.patch_size_size() == 3) return absl::OkStatus();
  return Invalid("model.patch_size is [", absl::StrJoin(spec.patch_size(), ", "),
                 "]; allowed: three numbers, for frames, height and width");
}

std::vector<v1::DatasetSpec> DatasetsOf(const v1::JobSpec& spec) {
  std::vector<v1::DatasetSpec> datasets(spec.datasets().begin(), spec.datasets().end());
  if (datasets.empty()) datasets.emplace_back().set_data(spec.data());
  for (v1::DatasetSpec& dataset : datasets) {
    if (dataset.trigger().empty()) dataset.set_trigger(spec.trigger());
  }
  return datasets;
}

double PeakLearningRate(const v1::JobSpec& job) {
  if (job.optimizer().has_learning_rate()) return job.optimizer().learning_rate();
  if (job.lora().rank() > 0) return 1e-4;
  if (!job.model().pretrained().empty()) return 1e-5;
  // The rate falls with the model's width, from 6e-3 for `tiny` to about 1e-4 for Wan 1.3B.
  const double width = job.model().heads() * job.model().head_dim();
  return 6e-3 * std::pow(std::min(1.0, 128 / width), 1.5);
}

void FillJobDefaults(v1::JobSpec& spec) {
  const bool length_in_epochs = spec.has_epochs() && !spec.has_steps();
  FillDefaults(spec, JobKey::TopLevel(), spec);
  if (length_in_epochs) spec.clear_steps();
}

absl::Status CheckJobKeys(const v1::JobSpec& spec) {
  DSV_RETURN_IF_ERROR(CheckKeys(JobKey::TopLevel(), spec));
  DSV_RETURN_IF_ERROR(CheckSampleSize(spec.samples()));
  return CheckPatchSize(spec.model());
}

absl::Status CheckJobSpec(const v1::JobSpec& spec) {
  DSV_RETURN_IF_ERROR(CheckProgram(spec));
  if (!IsProgram(spec)) {
    DSV_RETURN_IF_ERROR(spec.test_links() ? CheckLinkTest(spec) : CheckDatasets(spec));
  }
  if (spec.has_epochs() && spec.has_steps()) {
    return Invalid("steps and epochs are both given; allowed: one of them");
  }
  DSV_RETURN_IF_ERROR(CheckJobKeys(spec));
  DSV_RETURN_IF_ERROR(CheckRecipe(spec));
  if (spec.lora().rank() > 0 && spec.model().pretrained().empty()) {
    return Invalid("lora.rank is ", spec.lora().rank(),
                   "; allowed: 0, unless model.pretrained is set");
  }
  const MeshShape mesh(spec.parallel());
  DSV_RETURN_IF_ERROR(CheckMesh(mesh));
  DSV_RETURN_IF_ERROR(CheckBatches(mesh, spec.training()));
  return CheckElasticRange(mesh, spec.scheduling().min_ranks());
}

absl::StatusOr<v1::JobSpec> CompleteJobSpec(v1::JobSpec spec) {
  FillJobDefaults(spec);
  DSV_RETURN_IF_ERROR(CheckJobSpec(spec));
  return spec;
}

}  // namespace dsv
