// Wan 2.1 and 2.2: diffusers' WanTransformer3DModel.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/data/json_fields.h"
#include "models/family.h"
#include "models/stored/renaming.h"

namespace dsv {
namespace {

constexpr char kQueryKeyNorm[] = "rms_norm_across_heads";
constexpr int64_t kMaskChannels = 4;
constexpr int64_t kReleasedHeadDim = 128;
constexpr int64_t kWan5bChannels = 48;

// This is the makers' negative prompt. The models were tuned against these exact words.
constexpr char kNegativePrompt[] =
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走";

ModelShape Sized(int64_t blocks, int64_t heads, int64_t head_dim, int64_t ffn_dim,
                 int64_t channels = 16) {
  return {.blocks = blocks,
          .heads = heads,
          .head_dim = head_dim,
          .ffn_dim = ffn_dim,
          .channels = channels,
          .own = {{"time_features", 256}, {"image_positions", 0}}};
}

void SetInputChannels(ModelShape& shape, int64_t inputs) {
  shape.image_to_video = inputs != shape.channels;
  shape.condition_channels = inputs - shape.channels;
  if (shape.image_to_video && shape.condition_channels != kMaskChannels + shape.channels) {
    throw JsonError(absl::StrCat("it takes ", inputs, " channels; allowed: ", shape.channels,
                                 " for text to video, or ", 2 * shape.channels + kMaskChannels,
                                 " for image to video"));
  }
  if (shape.image_dim > 0 && !shape.image_to_video) {
    throw JsonError("it has an image embedder, but no channels for an image");
  }
}

// The name in Wan's own code, which ComfyUI uses too.
std::string OriginalName(const std::string& name) {
  return Renamed(name, {{"^condition_embedder.time_embedder.linear_1", "time_embedding.0"},
                        {"^condition_embedder.time_embedder.linear_2", "time_embedding.2"},
                        {"^condition_embedder.text_embedder.linear_1", "text_embedding.0"},
                        {"^condition_embedder.text_embedder.linear_2", "text_embedding.2"},
                        {"^condition_embedder.time_proj", "time_projection.1"},
                        {"^condition_embedder.image_embedder.norm1", "img_emb.proj.0"},
                        {"^condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"},
                        {"^condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"},
                        {"^condition_embedder.image_embedder.norm2", "img_emb.proj.4"},
                        {"^condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"},
                        {"^scale_shift_table", "head.modulation"},
                        {"^proj_out", "head.head"},
                        {"scale_shift_table", "modulation"},
                        {".attn1.", ".self_attn."},
                        {".attn2.", ".cross_attn."},
                        {".to_out.0", ".o"},
                        {".to_", "."},
                        {".add_k_proj", ".k_img"},
                        {".add_v_proj", ".v_img"},
                        {".norm_added_k", ".norm_k_img"},
                        {".ffn.net.0.proj", ".ffn.0"},
                        {".ffn.net.2", ".ffn.2"},
                        {".norm2.", ".norm3."}});
}

class WanDescription : public Family {
  std::string name() const override { return "wan"; }
  std::string diffusers_class() const override { return "WanTransformer3DModel"; }
  std::string original_class() const override { return "WanModel"; }

  // A model cannot reproduce a patch's noise if its width is less than the number of values in the
  // patch. A pixel patch has 96 values, so `tiny` is 128 wide. The MLPs of the DSV paper's three
  // models are sized to match the paper's parameter counts.
  std::vector<Preset> Presets() const override {
    return {{"tiny", Sized(2, 4, 32, 256), {{2, 4, 4}}},
            {"small", Sized(8, 4, 128, 2048), {{2, 4, 4}}},
            {"wan-1.3b", Sized(30, 12, 128, 8960)},
            {"wan-5b", Sized(30, 24, 128, 14336, kWan5bChannels)},
            {"wan-14b", Sized(40, 40, 128, 13824)},
            {"dsv-0.8b", Sized(28, 12, 96, 7680)},
            {"dsv-2.7b", Sized(32, 16, 128, 12288)},
            {"dsv-30b", Sized(42, 24, 256, 32768)}};
  }

  ModelShape FromConfig(const JsonField& config) const override {
    if (const JsonField norm = config["qk_norm"];
        norm.present() && norm.String() != kQueryKeyNorm) {
      norm.Refuse(kQueryKeyNorm);
    }
    if (const JsonField norm = config["cross_attn_norm"]; norm.present() && !norm.Boolean()) {
      norm.Refuse("true");
    }
    const auto optional = [&](const std::string& key, int64_t absent) {
      return config[key].present() ? config[key].Integer(1, 1 << 15) : absent;
    };
    const int64_t inputs = config["in_channels"].Integer(1, 1 << 15);
    ModelShape shape =
        Sized(config["num_layers"].Integer(1, 256), config["num_attention_heads"].Integer(1, 128),
              config["attention_head_dim"].Integer(2, 256), config["ffn_dim"].Integer(8, 1 << 18),
              optional("out_channels", inputs));
    shape.text_dim = config["text_dim"].Integer(1, 1 << 15);
    shape.image_dim = optional("image_dim", 0);
    shape.epsilon = config["eps"].Number();
    shape.own["time_features"] = config["freq_dim"].Integer(2, 1 << 15);
    shape.own["image_positions"] = optional("pos_embed_seq_len", 0);
    SetInputChannels(shape, inputs);
    const std::vector<int64_t> patch = config["patch_size"].Integers(1, 64);
    if (patch.size() != 3) config["patch_size"].Refuse("[frames, height, width]");
    std::ranges::copy(patch, shape.patch.begin());
    if (optional("added_kv_proj_dim", 0) != (shape.image_dim > 0 ? shape.width() : 0)) {
      config["added_kv_proj_dim"].Refuse(
          "the model's width if there is an image_dim, or else null");
    }
    if (shape.head_dim % 2 != 0) config["attention_head_dim"].Refuse("an even number");
    if (shape.own_size("time_features") % 2 != 0) config["freq_dim"].Refuse("an even number");
    if (shape.epsilon <= 0) config["eps"].Refuse("a number above 0");
    return shape;
  }

  std::string ToConfig(const ModelShape& shape) const override {
    const auto unless_zero = [](int64_t size) { return size > 0 ? nlohmann::json(size) : nullptr; };
    const nlohmann::json config = {
        {"_class_name", diffusers_class()},
        {"added_kv_proj_dim", unless_zero(shape.image_dim > 0 ? shape.width() : 0)},
        {"attention_head_dim", shape.head_dim},
        {"cross_attn_norm", true},
        {"eps", shape.epsilon},
        {"ffn_dim", shape.ffn_dim},
        {"freq_dim", shape.own_size("time_features")},
        {"image_dim", unless_zero(shape.image_dim)},
        {"in_channels", shape.channels + shape.condition_channels},
        {"num_attention_heads", shape.heads},
        {"num_layers", shape.blocks},
        {"out_channels", shape.channels},
        {"patch_size", shape.patch},
        {"pos_embed_seq_len", unless_zero(shape.own_size("image_positions"))},
        {"qk_norm", kQueryKeyNorm},
        {"rope_max_seq_len", 1024},
        {"text_dim", shape.text_dim}};
    return config.dump(2) + "\n";
  }

  std::optional<ModelShape> FromTensors(const TensorShapes& shapes, int64_t heads) const override {
    const std::string patches = "patch_embedding.weight";
    const std::string embedders = "condition_embedder.";
    if (shapes(patches).empty() || shapes("blocks.0.attn2.norm_q.weight").empty()) {
      return std::nullopt;
    }
    const int64_t width = SizeOf(shapes, patches, 0);
    // The number of heads cannot be read from any tensor's shape.
    if (heads == 0 && width % kReleasedHeadDim == 0) heads = width / kReleasedHeadDim;
    if (heads == 0 || width % heads != 0) {
      throw JsonError(absl::StrCat("it is ", width, " wide, which does not say how many heads it ",
                                   "has; give a folder with a config.json"));
    }
    ModelShape shape = Sized(CountBlocks(shapes, "blocks.", ".attn1.to_q.weight"), heads,
                             width / heads, SizeOf(shapes, "blocks.0.ffn.net.0.proj.weight", 0));
    for (size_t axis = 0; axis < 3; ++axis) shape.patch[axis] = SizeOf(shapes, patches, 2 + axis);
    shape.channels = SizeOf(shapes, "proj_out.weight", 0) / shape.patch_cells();
    shape.text_dim = SizeOf(shapes, embedders + "text_embedder.linear_1.weight", 1);
    shape.own["time_features"] = SizeOf(shapes, embedders + "time_embedder.linear_1.weight", 1);
    if (const std::string norm = embedders + "image_embedder.norm1.weight"; !shapes(norm).empty()) {
      shape.image_dim = SizeOf(shapes, norm, 0);
    }
    if (const std::string table = embedders + "image_embedder.pos_embed"; !shapes(table).empty()) {
      shape.own["image_positions"] = SizeOf(shapes, table, 1);
    }
    SetInputChannels(shape, SizeOf(shapes, patches, 1));
    return shape;
  }

  std::vector<StoredName> OtherNames(const std::string& name) const override {
    return {{OriginalName(name)}};
  }

  // ComfyUI reads these keys, and diffusers converts them.
  std::vector<LoraFormat> LoraFormats() const override {
    return {{.key = [](const std::string& name) {
      return StoredName{"diffusion_model." + OriginalName(name)};
    }}};
  }

  std::vector<BlockLayer> Layers(const ModelShape& shape) const override {
    const int64_t width = shape.width();
    std::vector<BlockLayer> layers;
    for (const auto& [attention, group] :
         {std::pair("attn1.", "self_attention"), std::pair("attn2.", "cross_attention")}) {
      for (const char* layer : {"to_q", "to_k", "to_v", "to_out.0"}) {
        layers.push_back({absl::StrCat(attention, layer), group, width, width});
      }
    }
    if (shape.image_dim > 0) {
      for (const char* layer : {"attn2.add_k_proj", "attn2.add_v_proj"}) {
        layers.push_back({layer, "image_attention", width, width, /*inseparable=*/true});
      }
    }
    layers.push_back({"ffn.net.0.proj", "mlp", width, shape.ffn_dim});
    layers.push_back({"ffn.net.2", "mlp", shape.ffn_dim, width});
    return layers;
  }

  ModelProfile Profile(const ModelShape& shape) const override {
    constexpr int64_t kTextTokens = 512;
    constexpr int64_t kImageTokens = 257;
    const int64_t width = shape.width();
    const int64_t image = shape.image_dim;
    ModelProfile profile{
        .before_attention = 6, .after_attention = image > 0 ? 9 : 7, .tensor_exchanges = 3};
    // These count the modulation table, the norm before cross-attention, and the Q and K norms.
    profile.block_parameters = (6 + 2 + 4 + (image > 0 ? 1 : 0)) * width;
    for (const BlockLayer& layer : Layers(shape)) {
      profile.block_parameters += (layer.inputs + 1) * layer.outputs;
    }
    profile.precise_parameters =
        (shape.own_size("time_features") + 1) * width + (width + 1) * 7 * width + 2 * width;
    const int64_t inputs = (shape.channels + shape.condition_channels) * shape.patch_cells();
    profile.other_parameters = profile.precise_parameters + (inputs + 1) * width +
                               (shape.text_dim + 1) * width +
                               (width + 1) * (width + shape.patch_values());
    if (image > 0) {
      profile.other_parameters += (image + 1) * (image + width) +
                                  (2 + shape.own_size("image_positions")) * image + 2 * width;
    }
    const int64_t keys = kTextTokens + (image > 0 ? kImageTokens : 0);
    profile.multiply_adds = static_cast<double>(width) * (6 * width + 2 * shape.ffn_dim + 2 * keys);
    return profile;
  }

  Recipe RecipeFor(const ModelShape& shape, bool two_experts) const override {
    Recipe recipe{.sampler = "unipc",
                  .shift = 5,
                  .overrides_scheduler = two_experts,
                  .negative_prompt = kNegativePrompt,
                  .takes_first_frame = shape.channels == kWan5bChannels && !shape.image_to_video};
    if (!two_experts) return recipe;
    if (shape.image_to_video) {
      recipe.guidance = 3.5;
      recipe.expert_boundary = 0.9;
    } else {
      recipe.shift = 12;
      recipe.guidance = 4;
      recipe.low_noise_guidance = 3;
      recipe.expert_boundary = 0.875;
    }
    return recipe;
  }

  std::vector<std::string> Inputs(const ModelShape& shape) const override {
    std::vector<std::string> inputs = {kTextInput};
    if (shape.image_to_video) inputs.emplace_back(kConditionInput);
    if (shape.image_dim > 0) inputs.emplace_back(kImageInput);
    return inputs;
  }

  bool MayKeepFirstFrame(const ModelShape& shape) const override {
    return !shape.image_to_video && shape.patch[0] == 1;
  }
};

}  // namespace

const Family& WanFamily() {
  static const WanDescription family;
  return family;
}

}  // namespace dsv
