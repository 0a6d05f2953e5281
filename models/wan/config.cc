#include "models/wan/config.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/json_fields.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

constexpr char kClassName[] = "WanTransformer3DModel";
constexpr char kQueryKeyNorm[] = "rms_norm_across_heads";

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

void CheckKind(const JsonField& config) {
  const JsonField name = config["_class_name"];
  if (!name.present() || name.String() != kClassName) {
    name.Refuse(absl::StrCat(kClassName, " (a checkpoint in diffusers' format)"));
  }
  const int64_t inputs = config["in_channels"].Integer(1, 1 << 15);
  const JsonField outputs = config["out_channels"];
  if (config["image_dim"].present() || config["added_kv_proj_dim"].present() ||
      (outputs.present() && outputs.Integer(1, 1 << 15) != inputs)) {
    throw JsonError("this is an image-to-video model; only text-to-video models are supported");
  }
  if (const JsonField norm = config["qk_norm"]; norm.present() && norm.String() != kQueryKeyNorm) {
    norm.Refuse(kQueryKeyNorm);
  }
  if (const JsonField norm = config["cross_attn_norm"]; norm.present() && !norm.Boolean()) {
    norm.Refuse("true");
  }
}

ModelShape ToShape(const JsonField& config) {
  CheckKind(config);
  ModelShape shape{.blocks = config["num_layers"].Integer(1, 256),
                   .heads = config["num_attention_heads"].Integer(1, 128),
                   .head_dim = config["attention_head_dim"].Integer(2, 256),
                   .ffn_dim = config["ffn_dim"].Integer(8, 1 << 18),
                   .channels = config["in_channels"].Integer(1, 1 << 15),
                   .text_dim = config["text_dim"].Integer(1, 1 << 15),
                   .time_features = config["freq_dim"].Integer(2, 1 << 15),
                   .epsilon = config["eps"].Number()};
  const std::vector<int64_t> patch = config["patch_size"].Integers(1, 64);
  if (patch.size() != 3) config["patch_size"].Refuse("[frames, height, width]");
  std::ranges::copy(patch, shape.patch.begin());
  if (shape.head_dim % 2 != 0) config["attention_head_dim"].Refuse("an even number");
  if (shape.time_features % 2 != 0) config["freq_dim"].Refuse("an even number");
  if (shape.epsilon <= 0) config["eps"].Refuse("a number above 0");
  return shape;
}

}  // namespace

fs::path TransformerFolder(const fs::path& pretrained) {
  return Exists(pretrained / "transformer") ? pretrained / "transformer" : pretrained;
}

absl::StatusOr<ModelShape> ReadModelConfig(const fs::path& pretrained) {
  const fs::path folder = TransformerFolder(pretrained);
  if (Exists(folder / ".." / "transformer_2") || Exists(pretrained / "high_noise_model")) {
    return absl::InvalidArgumentError(
        absl::StrCat("model.pretrained: ", pretrained.string(),
                     " is a two-expert model, like Wan 2.2 A14B; only models with one transformer "
                     "are supported"));
  }
  const fs::path file = folder / "config.json";
  try {
    const nlohmann::json config = ReadJsonFile(file);
    return ToShape(JsonField(config));
  } catch (const JsonError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("model.pretrained: ", file.string(), ": ", error.what()));
  }
}

std::string ModelConfigJson(const ModelShape& shape) {
  const nlohmann::json config = {{"_class_name", kClassName},
                                 {"added_kv_proj_dim", nullptr},
                                 {"attention_head_dim", shape.head_dim},
                                 {"cross_attn_norm", true},
                                 {"eps", shape.epsilon},
                                 {"ffn_dim", shape.ffn_dim},
                                 {"freq_dim", shape.time_features},
                                 {"image_dim", nullptr},
                                 {"in_channels", shape.channels},
                                 {"num_attention_heads", shape.heads},
                                 {"num_layers", shape.blocks},
                                 {"out_channels", shape.channels},
                                 {"patch_size", shape.patch},
                                 {"pos_embed_seq_len", nullptr},
                                 {"qk_norm", kQueryKeyNorm},
                                 {"rope_max_seq_len", 1024},
                                 {"text_dim", shape.text_dim}};
  return config.dump(2) + "\n";
}

}  // namespace dsv
