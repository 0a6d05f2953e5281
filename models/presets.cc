#include "models/presets.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/job_spec.h"
#include "common/system/status_macros.h"
#include "models/stored/pretrained.h"

namespace dsv {
namespace {

constexpr char kPrepareAdvice[] = "; prepare the clips with `--model` naming the same model";

std::optional<Preset> FindPreset(const std::string& name) {
  for (const Family* family : Families()) {
    for (const Preset& preset : family->Presets()) {
      if (preset.name == name) return preset;
    }
  }
  return std::nullopt;
}

v1::ModelSpec WithMissingSizes(v1::ModelSpec spec, const ModelShape& shape) {
  if (!spec.has_family()) spec.set_family(shape.family);
  if (!spec.has_blocks()) spec.set_blocks(shape.blocks);
  if (!spec.has_heads()) spec.set_heads(shape.heads);
  if (!spec.has_head_dim()) spec.set_head_dim(shape.head_dim);
  if (!spec.has_ffn_dim()) spec.set_ffn_dim(shape.ffn_dim);
  if (spec.patch_size().empty()) {
    spec.mutable_patch_size()->Add(shape.patch.begin(), shape.patch.end());
  }
  return spec;
}

absl::Status CheckOneTransformer(const v1::ModelSpec& spec) {
  const char* key = spec.has_experts()                     ? "experts"
                    : spec.has_expert_boundary()           ? "expert_boundary"
                    : !spec.pretrained_low_noise().empty() ? "pretrained_low_noise"
                                                           : nullptr;
  if (key == nullptr) return absl::OkStatus();
  return Invalid("model.", key, " is set, but the model does not have two experts");
}

absl::StatusOr<Pretrained> Read(const v1::ModelSpec& spec) {
  absl::StatusOr<Pretrained> model = ReadPretrained(spec);
  if (model.ok()) return model;
  return absl::Status(model.status().code(),
                      absl::StrCat("model.pretrained: ", model.status().message()));
}

absl::StatusOr<v1::ModelSpec> ResolvePretrained(const v1::ModelSpec& spec) {
  if (spec.has_preset()) {
    return Invalid("model.preset is ", spec.preset(),
                   ", but model.pretrained fixes every size; give one");
  }
  DSV_ASSIGN_OR_RETURN(const Pretrained model, Read(spec));
  const ModelShape& shape = model.shape;
  v1::ModelSpec resolved = WithMissingSizes(spec, shape);
  const std::array<std::string, 3> sizes[] = {
      {"family", resolved.family(), shape.family},
      {"blocks", absl::StrCat(resolved.blocks()), absl::StrCat(shape.blocks)},
      {"heads", absl::StrCat(resolved.heads()), absl::StrCat(shape.heads)},
      {"head_dim", absl::StrCat(resolved.head_dim()), absl::StrCat(shape.head_dim)},
      {"ffn_dim", absl::StrCat(resolved.ffn_dim()), absl::StrCat(shape.ffn_dim)},
      {"patch_size", absl::StrJoin(resolved.patch_size(), ","), absl::StrJoin(shape.patch, ",")}};
  for (const auto& [key, given, fixed] : sizes) {
    if (given != fixed) {
      return Invalid("model.", key, " is ", given, ", but model.pretrained fixes it at ", fixed);
    }
  }
  const bool lone = model.transformers.size() == 1;
  // Wan 5B and the models with an image encoder never have two experts.
  const bool lone_expert = lone && spec.has_experts() && model.recipe.expert_boundary > 0 &&
                           !model.recipe.takes_first_frame && shape.image_dim == 0;
  if (lone_expert && spec.experts() == "both") {
    return Invalid("model.experts is both, but model.pretrained holds one transformer; allowed: ",
                   "high or low, or name the second expert with model.pretrained_low_noise");
  }
  if (lone && !lone_expert) {
    DSV_RETURN_IF_ERROR(CheckOneTransformer(spec));
    return resolved;
  }
  if (!spec.has_experts()) resolved.set_experts("both");
  if (!spec.has_expert_boundary()) resolved.set_expert_boundary(model.recipe.expert_boundary);
  if (resolved.expert_boundary() > 0) return resolved;
  return Invalid("model.expert_boundary is missing, and the model does not give one");
}

bool Holds(const Manifest& data, const std::string& tensor) {
  return tensor == kTextInput || std::ranges::count(data.clip_tensors, tensor) > 0 ||
         std::ranges::count(data.caption_tensors, tensor) > 0;
}

}  // namespace

absl::StatusOr<v1::ModelSpec> ResolveModel(const v1::ModelSpec& spec, bool on_gpu,
                                           DataSpace space) {
  DSV_RETURN_IF_ERROR(CheckPatchSize(spec));
  if (!spec.pretrained().empty()) return ResolvePretrained(spec);
  DSV_RETURN_IF_ERROR(CheckOneTransformer(spec));

  v1::ModelSpec named = spec;
  if (!named.has_preset()) named.set_preset(on_gpu ? "small" : "tiny");
  std::optional<Preset> preset = FindPreset(named.preset());
  if (!preset) return Invalid("model.preset is ", named.preset(), ", which no family has");
  if (space == DataSpace::kPixel && preset->pixel_patch) preset->shape.patch = *preset->pixel_patch;
  return WithMissingSizes(named, preset->shape);
}

absl::StatusOr<ModelShape> ShapeForData(const v1::ModelSpec& resolved, const Manifest& data) {
  if (resolved.pretrained().empty()) {
    ModelShape shape = NominalShape(resolved);
    shape.channels = data.channels;
    shape.text_dim = data.text_dim;
    return FamilyOf(shape).Completed(shape);
  }
  DSV_ASSIGN_OR_RETURN(const Pretrained model, Read(resolved));
  ModelShape shape = model.shape;
  if (model.either_task) shape.image_to_video = Holds(data, kConditionInput);
  if (shape.channels != data.channels || shape.text_dim != data.text_dim) {
    return Invalid("model.pretrained takes ", shape.channels, " channels and text of width ",
                   shape.text_dim, ", but the data has ", data.channels, " and ", data.text_dim,
                   kPrepareAdvice);
  }
  for (const std::string& input : FamilyOf(shape).Inputs(shape)) {
    if (Holds(data, input)) continue;
    return Invalid("model.pretrained ",
                   shape.image_to_video ? "is an image-to-video model, and " : "",
                   "needs each clip's `", input, "`, which the data lacks", kPrepareAdvice);
  }
  return shape;
}

ModelShape NominalShape(const v1::ModelSpec& resolved) {
  const Family* family = FindFamily(resolved.family());
  if (family == nullptr) family = Families().front();
  const std::optional<Preset> preset = FindPreset(resolved.preset());
  ModelShape shape = preset && preset->shape.family == family->name()
                         ? preset->shape
                         : family->Presets().front().shape;
  shape.blocks = resolved.blocks();
  shape.heads = resolved.heads();
  shape.head_dim = resolved.head_dim();
  shape.ffn_dim = resolved.ffn_dim();
  if (resolved.patch_size_size() == 3) {
    std::ranges::copy(resolved.patch_size(), shape.patch.begin());
  }
  return family->Completed(shape);
}

std::vector<ExpertSpec> ExpertsOf(const v1::ModelSpec& resolved) {
  if (!resolved.has_experts()) return {ExpertSpec()};
  const double boundary = resolved.expert_boundary();
  return {{"high", boundary, 1, resolved.experts() != "low"},
          {"low", 0, boundary, resolved.experts() != "high"}};
}

int TrainedExperts(const v1::ModelSpec& resolved) { return resolved.experts() == "both" ? 2 : 1; }

int HeldExperts(const v1::JobSpec& job) {
  return job.model().has_experts() && DrawsSamples(job) ? 2 : TrainedExperts(job.model());
}

int AttentionBlocks(const v1::ModelSpec& resolved) {
  return resolved.blocks() * TrainedExperts(resolved);
}

bool DrawsSamples(const v1::JobSpec& job) {
  return job.samples().every_steps() > 0 || job.samples().at_start();
}

std::vector<BlockLayer> AdaptedLayers(const v1::JobSpec& job, const ModelShape& shape) {
  if (job.lora().rank() == 0) return {};
  const auto& choices = job.lora().layers();
  return ChooseLayers(shape, {choices.begin(), choices.end()})
      .value_or(FamilyOf(shape).Layers(shape));
}

ClipShape TokenGrid(const ModelShape& shape, const ClipShape& clip) {
  return {.frames = std::max<int64_t>(1, clip.frames / shape.patch[0]),
          .height = std::max<int64_t>(1, clip.height / shape.patch[1]),
          .width = std::max<int64_t>(1, clip.width / shape.patch[2])};
}

int64_t MaxTokens(const ModelShape& shape, const Manifest& data) {
  int64_t most = 0;
  for (const Bucket& bucket : data.buckets) {
    most = std::max(most, TokenGrid(shape, bucket.shape).volume());
  }
  return most;
}

}  // namespace dsv
