#include "models/model_use.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "common/job/mesh_shape.h"
#include "common/system/status_macros.h"
#include "models/presets.h"
#include "models/stored/pretrained.h"
#include "models/timesteps.h"

namespace dsv {
namespace {

struct Findings {
  std::vector<std::string> mistakes;
  std::vector<std::string> warnings;
};

void CheckExperts(const v1::ModelSpec& spec, const Pretrained& model, Findings& found) {
  if (FamilyOf(model.shape).RecipeFor(model.shape, /*two_experts=*/true).expert_boundary == 0) {
    return;
  }
  const std::string path = model.transformers[0];
  std::string named = ExpertNamedBy(path);
  // In a pipeline of two experts, the folder `transformer` is the high-noise expert, even if the
  // other expert was not downloaded.
  if (path.ends_with("/transformer") && !PipelineOf(path).empty() &&
      model.recipe.expert_boundary > 0) {
    named = "high";
  }
  if (model.transformers.size() == 2) {
    if (path != model.transformers[1] &&
        (named == "low" || ExpertNamedBy(model.transformers[1]) == "high")) {
      found.mistakes.push_back(absl::StrCat(
          "model.pretrained must be the high-noise expert and model.pretrained_low_noise the ",
          "low-noise one, but their names say otherwise: ", path, " and ",
          model.transformers[1].string()));
    }
  } else if (!named.empty() && named != spec.experts()) {
    found.mistakes.push_back(absl::StrCat(
        "by its name, ", path, " is the ", named, "-noise expert of a pair, but it would be ",
        "trained on the other's noise levels; set model.experts to ", named,
        ", or give both with model.pretrained and model.pretrained_low_noise"));
  } else if (!spec.has_experts() && model.shape.image_to_video && model.shape.image_dim == 0) {
    // Only Wan 2.2's experts take an image without an image encoder.
    found.warnings.push_back(absl::StrCat(
        path, " looks like one of two experts, but it is trained at every noise level; set ",
        "model.experts to high or low to train it on its own levels"));
  }
}

void CheckStills(const Manifest& data, Findings& found) {
  int64_t clips = 0, stills = 0;
  for (const Bucket& bucket : data.buckets) {
    clips += bucket.clips;
    if (bucket.shape.frames == 1) stills += bucket.clips;
  }
  constexpr char kWhy[] =
      "an image-to-video model learns from videos: a still's target is the very image that the "
      "model is given";
  // The manifest's example clip has several frames if any training clip does.
  if (data.example.shape.frames == 1) {
    found.mistakes.push_back(absl::StrCat("the data has only stills to train on, but ", kWhy,
                                          ". Add videos, or train a text-to-video model"));
  } else if (stills > 0) {
    found.warnings.push_back(
        absl::StrCat(stills, " of the ", clips, " clips are stills, but ", kWhy));
  }
}

absl::Status CheckLoraKeys(const v1::JobSpec& job, const ModelShape& shape) {
  const v1::LoraSpec& lora = job.lora();
  const bool both = TrainedExperts(job.model()) == 2;
  if (lora.rank() == 0) {
    const char* key = !lora.layers().empty()                     ? "lora.layers"
                      : !lora.start_from().empty()               ? "lora.start_from"
                      : !lora.helper().empty()                   ? "lora.helper"
                      : job.training().frozen_weights() == "fp8" ? "training.frozen_weights"
                      : job.training().stream_blocks() > 0       ? "training.stream_blocks"
                                                                 : nullptr;
    if (key != nullptr) return Invalid(key, " is for a LoRA, but lora.rank is 0");
  }
  for (const auto& [key, first, second] :
       {std::tuple("lora.start_from", lora.start_from(), lora.start_from_low_noise()),
        std::tuple("lora.helper", lora.helper(), lora.helper_low_noise())}) {
    if (both && first.empty() != second.empty()) {
      return Invalid("both experts learn, so ", key, " and ", key,
                     "_low_noise go together; they may name one file");
    }
    if (!both && !second.empty()) {
      return Invalid(key, "_low_noise is set, but only one transformer learns; its LoRA is ", key);
    }
  }
  if (lora.has_helper_strength() && lora.helper().empty()) {
    return Invalid("lora.helper_strength is set, but lora.helper is not");
  }
  return ChooseLayers(shape, {lora.layers().begin(), lora.layers().end()}).status();
}

absl::Status CheckTimestepKeys(const v1::JobSpec& job) {
  // If the timestep range holds less probability than this, rounding errors would decide the draws.
  constexpr double kLeastShare = 1e-6;
  const v1::TrainingSpec& training = job.training();
  if ((training.has_logit_mean() || training.has_logit_std()) &&
      training.timestep_sampling() != "logit_normal") {
    return Invalid("training.logit_mean and training.logit_std need ",
                   "training.timestep_sampling: logit_normal");
  }
  const Timesteps timesteps(training);
  const std::string range = absl::StrCat("training.min_timestep and training.max_timestep are ",
                                         timesteps.min(), " and ", timesteps.max());
  if (timesteps.ShareInRange() < kLeastShare) {
    return Invalid(range, "; allowed: a range that training.timestep_sampling draws from");
  }
  for (const ExpertSpec& expert : ExpertsOf(job.model())) {
    const double share =
        timesteps.QuantileOf(expert.most_sigma) - timesteps.QuantileOf(expert.least_sigma);
    if (!expert.learns || share >= kLeastShare) continue;
    return Invalid(range, ", and none of those timesteps would go to the ", expert.name,
                   "-noise expert, which takes ", expert.least_sigma, " to ", expert.most_sigma,
                   "; change them, or model.experts");
  }
  return absl::OkStatus();
}

absl::Status CheckImageKeys(const v1::JobSpec& job, const ModelShape& shape) {
  const bool may_keep = FamilyOf(shape).MayKeepFirstFrame(shape);
  if (job.training().image_share() > 0 && !may_keep) {
    return Invalid("training.image_share is ", job.training().image_share(),
                   "; allowed: 0, since this model ",
                   shape.image_to_video ? "takes an image with every clip"
                                        : "cannot leave a first frame without noise");
  }
  const v1::SamplesSpec& samples = job.samples();
  const int prompts = std::max(1, samples.prompts_size());
  if (samples.images_size() > 1 && samples.images_size() != prompts) {
    return Invalid("samples.images has ", samples.images_size(),
                   " items; allowed: one, or one for each of samples.prompts");
  }
  if (!samples.last_images().empty() && samples.last_images_size() != samples.images_size()) {
    return Invalid("samples.last_images has ", samples.last_images_size(),
                   " items; allowed: as many as samples.images");
  }
  return absl::OkStatus();
}

absl::Status CheckTensorParallel(const v1::JobSpec& job, const ModelShape& shape) {
  const int64_t ranks = MeshShape(job.parallel()).tensor_parallel;
  const int64_t common = std::gcd(shape.width(), shape.ffn_dim);
  if (common % ranks != 0) {
    return Invalid("parallel.tensor_parallel is ", ranks,
                   "; allowed: a divisor of both the model's width, ", shape.width(),
                   ", and its ffn_dim, ", shape.ffn_dim);
  }
  // Splitting a matrix must not change which weights share an FP8 scale, or rounding would differ.
  if (ranks > 1 && job.training().frozen_weights() == "fp8" &&
      common / ranks % kFp8WeightsPerScale != 0) {
    return Invalid(
        "parallel.tensor_parallel is ", ranks, "; allowed with training.frozen_weights: fp8: 1, ",
        "or a number that cuts the model's width, ", shape.width(), ", and its ffn_dim, ",
        shape.ffn_dim, ", into multiples of ", kFp8WeightsPerScale);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckJobForModel(const v1::JobSpec& job, const ModelShape& shape) {
  DSV_RETURN_IF_ERROR(CheckTensorParallel(job, shape));
  DSV_RETURN_IF_ERROR(CheckLoraKeys(job, shape));
  DSV_RETURN_IF_ERROR(CheckTimestepKeys(job));
  return CheckImageKeys(job, shape);
}

absl::StatusOr<std::vector<std::string>> CheckModelUse(const v1::JobSpec& job,
                                                       const ModelShape& shape,
                                                       const Manifest& data, bool resumed) {
  if (job.model().pretrained().empty()) return std::vector<std::string>();
  DSV_ASSIGN_OR_RETURN(const Pretrained model, ReadPretrained(job.model()));
  if (std::ssize(model.transformers) < HeldExperts(job)) {
    return Invalid(
        "samples need both experts, but model.pretrained holds one; give both with "
        "model.pretrained and model.pretrained_low_noise, or turn the samples off");
  }
  Findings found;
  CheckExperts(job.model(), model, found);
  if (model.named_for_images == !shape.image_to_video) {
    found.mistakes.push_back(absl::StrCat(
        "by its name or its config.json, ", model.transformers[0].string(), " makes videos from ",
        shape.image_to_video ? "text, but the data was prepared with images"
                             : "images, but the data was prepared without them",
        "; prepare it with a pipeline for the same task"));
  }
  if (shape.image_to_video) CheckStills(data, found);
  if (model.recipe.takes_first_frame && job.training().image_share() == 0) {
    found.warnings.emplace_back(
        "this model makes videos from text or from an image, but the job trains it for text "
        "alone; set training.image_share above 0 to train it for images too");
  }
  if (!resumed && !found.mistakes.empty()) return Invalid(found.mistakes[0]);
  found.warnings.insert(found.warnings.end(), found.mistakes.begin(), found.mistakes.end());
  return found.warnings;
}

}  // namespace dsv
