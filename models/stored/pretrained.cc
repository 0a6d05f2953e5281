#include "models/stored/pretrained.h"

#include <algorithm>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "models/stored/stored_tensors.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

absl::Status WithJson(const fs::path& file, const std::function<void(const JsonField&)>& read) {
  try {
    const nlohmann::json document = ReadJsonFile(file, kMaxModelJsonBytes);
    read(JsonField(document));
    return absl::OkStatus();
  } catch (const JsonError& error) {
    return Invalid(file.string(), ": ", error.what());
  }
}

const Family* FamilyWith(std::string (Family::*property)() const, const JsonField& value) {
  const auto found = std::ranges::find(Families(), value.present() ? value.String() : "", property);
  return found == Families().end() ? nullptr : *found;
}

ModelShape FromConfig(const JsonField& config) {
  const Family* family = FamilyWith(&Family::diffusers_class, config["_class_name"]);
  if (family == nullptr) {
    config["_class_name"].Refuse(absl::StrJoin(
        Families(), ", ",
        [](std::string* text, const Family* each) { text->append(each->diffusers_class()); }));
  }
  return family->FromConfig(config);
}

absl::StatusOr<ModelShape> FromTensors(const fs::path& path, int64_t heads) {
  DSV_ASSIGN_OR_RETURN(const StoredTensors stored, StoredTensors::Open(path));
  try {
    for (const Family* family : Families()) {
      const TensorShapes shapes = [&](const std::string& name) {
        const auto match = stored.Find(*family, name);
        return match ? match->shape : std::vector<int64_t>();
      };
      // The shape goes through a configuration so that the configuration's checks apply to it.
      if (const std::optional<ModelShape> shape = family->FromTensors(shapes, heads)) {
        const nlohmann::json config = ParseJson(family->ToConfig(*shape));
        return FromConfig(JsonField(config));
      }
    }
  } catch (const JsonError& error) {
    return Invalid(path.string(), ": ", error.what());
  }
  const bool lora = std::ranges::any_of(stored.WeightNames(), [](const std::string& name) {
    return name.find("lora") != std::string::npos;
  });
  return Invalid(path.string(), ": ",
                 lora ? "it is a LoRA, which belongs in lora.start_from"
                      : "its tensors are those of no transformer that DSV trains");
}

// Sets `configured` to true if the shape came from diffusers' config.json.
absl::StatusOr<ModelShape> ReadShape(const fs::path& transformer, bool& configured) {
  std::optional<ModelShape> shape;
  int64_t heads = 0;
  if (const fs::path file = transformer / "config.json"; PathExists(file)) {
    DSV_RETURN_IF_ERROR(WithJson(file, [&](const JsonField& config) {
      if (FamilyWith(&Family::original_class, config["_class_name"]) == nullptr) {
        shape = FromConfig(config);
      } else if (config["num_heads"].present()) {
        heads = config["num_heads"].Integer(1, 128);
      }
    }));
  }
  configured = shape.has_value();
  if (shape) return *shape;
  return FromTensors(transformer, heads);
}

absl::StatusOr<std::vector<fs::path>> FindTransformers(const v1::ModelSpec& spec) {
  const fs::path path = spec.pretrained();
  const fs::path low_noise = spec.pretrained_low_noise();
  if (!PathExists(path)) return Invalid(path.string() + " does not exist");
  std::vector<fs::path> found;
  for (const auto& [high, low] : {std::pair("high_noise_model", "low_noise_model"),
                                  std::pair("transformer", "transformer_2")}) {
    for (const char* name : {high, low}) {
      if (found.size() < 2 && PathExists(path / name)) found.push_back(path / name);
    }
    // Without this check, a lone expert would be trained on noise levels that it was not made for.
    if (low_noise.empty() && !spec.has_experts() &&
        (path.filename() == high || path.filename() == low) &&
        PathExists(path.parent_path() / high) && PathExists(path.parent_path() / low)) {
      return Invalid(path.string(), ": ",
                     "it is one of two experts; name the folder above it, or say which it is "
                     "with model.experts");
    }
  }
  if (found.empty()) found = {path};
  if (!low_noise.empty()) found = {found[0], low_noise};
  return found;
}

// HunyuanVideo's releases all have tensors of the same shapes. Only a name such as
// `720p_t2v_distilled`, or Tencent's config.json, says how one is to be sampled.
absl::Status ReadHunyuanRelease(Pretrained& model) {
  fs::path path = model.transformers[0];
  if (!path.has_filename() || path.stem() == "diffusion_pytorch_model") path = path.parent_path();
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  std::string resolution = name;
  std::string task = name;
  if (const fs::path file = path / "config.json"; PathExists(file)) {
    DSV_RETURN_IF_ERROR(WithJson(file, [&](const JsonField& config) {
      if (config["ideal_resolution"].present()) resolution = config["ideal_resolution"].String();
      if (config["ideal_task"].present()) task = config["ideal_task"].String();
    }));
  }
  const bool for_images = absl::StrContains(task, "i2v");
  if (for_images != absl::StrContains(task, "t2v")) model.named_for_images = for_images;
  // This changes only a copy of the shape, because saved checkpoints must still match the original.
  constexpr double kSize720p = 960;
  ModelShape released = model.shape;
  released.image_to_video = for_images;
  if (absl::StrContains(resolution, "720p")) released.own["target_size"] = kSize720p;
  model.recipe = FamilyOf(released).RecipeFor(released, /*two_experts=*/false);
  if (absl::StrContains(name, "distill")) model.recipe.guidance = 1;
  return absl::OkStatus();
}

absl::Status ReadPipelineSettings(const fs::path& pipeline, Recipe& recipe) {
  const auto take = [](const JsonField& field, double above, double most, double& setting) {
    if (!field.present()) return;
    setting = field.Number();
    if (setting <= above || setting > most) {
      field.Refuse(absl::StrCat("above ", above, " and at most ", most));
    }
  };
  DSV_RETURN_IF_ERROR(WithJson(pipeline / "model_index.json", [&](const JsonField& index) {
    take(index["boundary_ratio"], 0, 0.999, recipe.expert_boundary);
    recipe.takes_first_frame |=
        index["expand_timesteps"].present() && index["expand_timesteps"].Boolean();
  }));
  if (const fs::path file = pipeline / "scheduler" / "scheduler_config.json"; PathExists(file)) {
    DSV_RETURN_IF_ERROR(WithJson(file, [&](const JsonField& scheduler) {
      const bool euler = scheduler["_class_name"].String() == "FlowMatchEulerDiscreteScheduler";
      recipe.sampler = euler ? "euler" : "unipc";
      if (recipe.overrides_scheduler) return;
      take(scheduler[euler ? "shift" : "flow_shift"], 0, 100, recipe.shift);
    }));
  }
  const fs::path file = pipeline / "guider" / "guider_config.json";
  if (!PathExists(file)) return absl::OkStatus();
  return WithJson(file, [&](const JsonField& guider) {
    take(guider["guidance_scale"], 0, 100, recipe.guidance);
  });
}

}  // namespace

absl::StatusOr<Pretrained> ReadPretrained(const v1::ModelSpec& spec) {
  Pretrained model;
  DSV_ASSIGN_OR_RETURN(model.transformers, FindTransformers(spec));
  bool configured = false;
  DSV_ASSIGN_OR_RETURN(model.shape, ReadShape(model.transformers[0], configured));
  model.either_task =
      !configured && !model.shape.image_to_video && model.shape.condition_channels > 0;
  const bool two_experts = model.transformers.size() == 2;
  if (two_experts) {
    DSV_ASSIGN_OR_RETURN(const ModelShape low, ReadShape(model.transformers[1], configured));
    if (low != model.shape) {
      return Invalid(model.transformers[1].string(), ": ",
                     "its sizes are not those of the high-noise expert");
    }
  }
  model.recipe = FamilyOf(model.shape).RecipeFor(model.shape, two_experts || spec.has_experts());
  if (model.either_task) DSV_RETURN_IF_ERROR(ReadHunyuanRelease(model));
  if (const fs::path pipeline = PipelineOf(spec.pretrained());
      !pipeline.empty() && PathExists(pipeline / "model_index.json")) {
    // A diffusers pipeline's own configuration says whether it has two experts.
    if (!two_experts) model.recipe.expert_boundary = 0;
    DSV_RETURN_IF_ERROR(ReadPipelineSettings(pipeline, model.recipe));
  }
  return model;
}

absl::StatusOr<ModelShape> ReadModelConfig(const fs::path& file) {
  ModelShape shape;
  DSV_RETURN_IF_ERROR(WithJson(file, [&](const JsonField& config) { shape = FromConfig(config); }));
  return shape;
}

std::string ExpertNamedBy(fs::path path) {
  const std::string stem = path.stem();
  if (stem.empty() || stem.starts_with("diffusion_pytorch_model") || stem == "adapter_model" ||
      stem == "pytorch_lora_weights") {
    path = path.parent_path();
  }
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  if (name == "transformer_2") return "low";
  if (name == "transformer") return PathExists(path.parent_path() / "transformer_2") ? "high" : "";

  const std::vector<std::string> words =
      absl::StrSplit(name, absl::ByAnyChar("._- ()[]"), absl::SkipEmpty());
  const std::string joined = absl::StrJoin(words, "");
  const std::string spaced = " " + absl::StrJoin(words, " ");
  // "High" or "low" alone could mean anything, except in the name of a Wan 2.2 14B.
  const bool a14b = absl::StrContains(joined, "a14b") ||
                    (absl::StrContains(joined, "wan22") && !absl::StrContains(joined, "5b"));
  const auto names = [&](const std::string& level) {
    // "Low" is also the end of "flow" and "slow", so it counts only at the start of a word.
    const std::string capital = level == "high" ? "HighNoise" : "LowNoise";
    return absl::StrContains(spaced, " " + level + " noise") ||
           absl::StrContains(spaced, " " + level + "noise") ||
           absl::StrContains(path.filename().string(), capital) ||
           (a14b && std::ranges::count(words, level) > 0);
  };
  if (names("high") == names("low")) return "";
  return names("high") ? "high" : "low";
}

fs::path PipelineOf(const fs::path& path) {
  if (path.empty()) return {};
  for (const fs::path& folder : {path, path.parent_path()}) {
    // A modular pipeline, such as MiniMax-H3, has only modular_model_index.json.
    for (const char* index : {"model_index.json", "modular_model_index.json"}) {
      if (PathExists(folder / index)) return folder;
    }
  }
  return {};
}

}  // namespace dsv
