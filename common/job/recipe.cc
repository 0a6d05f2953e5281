#include "common/job/recipe.h"

#include <absl/strings/str_join.h>

#include <filesystem>
#include <map>
#include <string_view>
#include <vector>

#include "common/data/json_fields.h"
#include "common/job/job_key.h"
#include "common/job/job_settings.h"
#include "common/run/sound_checkpoint.h"
#include "common/run/stored_settings.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultLoraRank = 32;

// Each list below holds keys and whole sections, separated by spaces.
constexpr std::string_view kKeysOfEveryRecipe =
    "name data datasets trigger output steps epochs seed attention recipe model.pretrained "
    "lora.rank lora.alpha lora.layers optimizer sparsity checkpoint scheduling validation "
    "parallel.ranks parallel.data_parallel parallel.layout "
    "training.batch_size training.precision training.compile training.recompute "
    "training.stream_blocks training.offload_blocks training.memory_limit_gib "
    "training.ema_decay training.image_share "
    "training.timestep_shift training.timestep_sampling training.logit_mean training.logit_std "
    "training.min_timestep training.max_timestep "
    "samples.every_steps samples.at_start samples.prompts samples.negative_prompt samples.size "
    "samples.frames samples.seed samples.images samples.last_images";
constexpr std::string_view kKeysOfTune =
    "training.caption_dropout training.audio_weight training.distilled_guidance "
    "samples.denoising_steps samples.guidance samples.shift";
constexpr std::string_view kKeysOfDistill = "distill causal";
constexpr std::string_view kKeysOfCausal =
    "causal training.caption_dropout samples.denoising_steps samples.guidance samples.shift";
constexpr std::string_view kKeysOfRecipesAlone =
    "distill causal training.compile training.audio_weight training.distilled_guidance";
// python/dsv/recipes chooses these keys' defaults, which depend on the recipe and the model.
constexpr std::string_view kDefaultsLeftToRecipes =
    "training.timestep_shift training.caption_dropout samples.denoising_steps "
    "training.image_share optimizer.beta1 optimizer.beta2 optimizer.final_rate_ratio";

// The transformers that the C++ trainer does not support, each with its default LoRA rank.
const std::map<std::string, int>& ModelsOfRecipesAlone() {
  static const std::map<std::string, int> models = {
      {"MiniMaxH3Transformer3DModel", 16}, {"LTX2VideoTransformer3DModel", kDefaultLoraRank}};
  return models;
}

bool Honours(const v1::JobSpec& spec, const std::string& key) {
  if (!IsRecipe(spec)) return !ListsKey(kKeysOfRecipesAlone, key);
  if (ListsKey(kKeysOfEveryRecipe, key)) return true;
  if (spec.recipe() == "distill") return ListsKey(kKeysOfDistill, key);
  return ListsKey(spec.recipe() == "causal" ? kKeysOfCausal : kKeysOfTune, key);
}

struct Transformer {
  std::string name;               // Its class in diffusers.
  bool has_extra_inputs = false;  // For Wan, this means that it needs an image.
};

// Describes a diffusers pipeline or transformer folder. Any other path gives an empty name.
Transformer ReadTransformer(const fs::path& model) {
  if (model.empty()) return {};
  std::error_code ignored;
  const fs::path inner = model / "transformer";
  try {
    const nlohmann::json config =
        ReadJsonFile((fs::exists(inner, ignored) ? inner : model) / "config.json");
    return {.name = JsonField(config)["_class_name"].String(),
            .has_extra_inputs = config.contains("in_channels") && config.contains("out_channels") &&
                                config["in_channels"] > config["out_channels"]};
  } catch (const JsonError&) {
    return {};
  }
}

// The ranks would refuse these models too, but only after all the clips had been encoded for them.
absl::Status CheckModel(const v1::JobSpec& spec, const Transformer& transformer) {
  const std::string& model = spec.model().pretrained();
  const auto refuse = [&](const std::string& allowed) {
    return Invalid("model.pretrained is ", QuoteValue(model), "; allowed ", allowed);
  };
  if (transformer.name.empty()) {
    return refuse("with a recipe: a diffusers pipeline, or its transformer's folder");
  }
  const bool is_wan = transformer.name == "WanTransformer3DModel";
  std::error_code ignored;
  if (!(is_wan || ModelsOfRecipesAlone().contains(transformer.name)) ||
      fs::exists(fs::path(model) / "transformer_2", ignored)) {
    return refuse("with a recipe: Wan 2.1, Wan 2.2 5B, MiniMax-H3 or LTX-2");
  }
  const bool is_causal = spec.recipe() == "causal" || spec.causal().has_chunk_frames();
  if (is_causal && (!is_wan || transformer.has_extra_inputs)) {
    return refuse("for a causal model: a Wan that generates video from text");
  }
  return absl::OkStatus();
}

// Copies the LoRA and causal settings that the student was trained with, which its weights require.
absl::Status TakeStudentSettings(v1::JobSpec& spec) {
  const std::optional<v1::CheckpointState> student = ReadStoredSettings(spec.distill().student());
  if (!student) return absl::OkStatus();
  DSV_ASSIGN_OR_RETURN(const CheckpointChoice start,
                       ResolveSoundCheckpoint(spec.distill().student()));
  spec.mutable_distill()->set_student(start.path);
  const v1::LoraSpec& trained = student->job().lora();
  v1::LoraSpec& lora = *spec.mutable_lora();
  if (!lora.has_rank()) lora.set_rank(trained.rank());
  if (!lora.has_alpha() && trained.has_alpha()) lora.set_alpha(trained.alpha());
  if (lora.layers().empty()) *lora.mutable_layers() = trained.layers();
  v1::CausalSpec causal = student->job().causal();
  causal.MergeFrom(spec.causal());
  *spec.mutable_causal() = causal;
  if (causal.ByteSizeLong() > 0 && !causal.has_chunk_frames()) {
    return Invalid("causal is given, but distill.student is not a causal run; leave causal out");
  }
  return absl::OkStatus();
}

absl::Status CheckValues(const v1::JobSpec& spec) {
  if (spec.training().precision() == v1::PRECISION_FP8) {
    return Invalid("training.precision is fp8; allowed with a recipe: bf16, fp32, fp64");
  }
  if (spec.parallel().layout() != v1::LAYOUT_POLICY_PLANNED) {
    return Invalid("parallel.layout is pinned; allowed with a recipe: planned");
  }
  if (const int groups = spec.parallel().data_parallel();
      groups > 0 && spec.training().batch_size() % groups != 0) {
    return Invalid("training.batch_size is ", spec.training().batch_size(),
                   "; allowed with a recipe: a multiple of parallel.data_parallel, which is ",
                   groups);
  }
  if (spec.recipe() == "distill" && spec.causal().ByteSizeLong() > 0 &&
      spec.distill().student().empty()) {
    return Invalid("causal is given, but distill.student is missing; allowed: a causal run");
  }
  return absl::OkStatus();
}

}  // namespace

void ChooseRecipe(v1::JobSpec& spec) {
  if (IsRecipe(spec)) return;
  if (ModelsOfRecipesAlone().contains(ReadTransformer(spec.model().pretrained()).name)) {
    spec.set_recipe("tune");
  }
}

absl::Status FillRecipeDefaults(v1::JobSpec& spec) {
  const std::string& model = spec.model().pretrained();
  if (model.empty()) return absl::OkStatus();
  if (!spec.distill().student().empty()) DSV_RETURN_IF_ERROR(TakeStudentSettings(spec));
  const Transformer transformer = ReadTransformer(model);
  DSV_RETURN_IF_ERROR(CheckModel(spec, transformer));
  if (!spec.lora().has_rank()) {
    const auto known = ModelsOfRecipesAlone().find(transformer.name);
    spec.mutable_lora()->set_rank(known == ModelsOfRecipesAlone().end() ? kDefaultLoraRank
                                                                        : known->second);
  }
  // Always store this key, because distillation recognises a causal student by it.
  if (spec.recipe() == "causal" && !spec.causal().has_chunk_frames()) {
    spec.mutable_causal()->set_chunk_frames(3);
  }
  return absl::OkStatus();
}

bool TakesUsualDefault(const v1::JobSpec& spec, const std::string& key) {
  return !IsRecipe(spec) || (Honours(spec, key) && !ListsKey(kDefaultsLeftToRecipes, key));
}

absl::Status CheckRecipe(const v1::JobSpec& spec) {
  std::vector<std::string> refused;
  for (const v1::SettingChange& given : ChangedSettings({}, spec)) {
    if (!Honours(spec, given.key())) refused.push_back(given.key());
  }
  const std::string keys = absl::StrJoin(refused, ", ");
  if (!IsRecipe(spec)) {
    if (refused.empty()) return absl::OkStatus();
    return Invalid("recipe is missing, and only a recipe reads ", keys,
                   "; allowed: tune, distill, causal");
  }
  if (spec.model().pretrained().empty()) {
    return Invalid("model.pretrained is missing; allowed: the model that the recipe ",
                   spec.recipe(), " starts from, which `dsv train --model` names too");
  }
  if (!refused.empty()) {
    return Invalid("the recipe ", spec.recipe(), " cannot honour ", keys,
                   "; allowed: the keys that docs/recipes.md lists for it");
  }
  return CheckValues(spec);
}

}  // namespace dsv
