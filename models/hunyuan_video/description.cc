// HunyuanVideo 1.5: diffusers' HunyuanVideo15Transformer3DModel.

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/data/json_fields.h"
#include "models/family.h"
#include "models/hunyuan_video/sizes.h"
#include "models/stored/renaming.h"

namespace dsv {
namespace {

constexpr char kName[] = "hunyuan-video-1.5";
constexpr char kMeanFlow[] = "it is a step-distilled model, which flow matching would undo";
constexpr int64_t kSize480p = 640;

ModelShape Released() {
  return {.family = kName,
          .blocks = 54,
          .heads = 16,
          .head_dim = 128,
          .ffn_dim = 8192,
          .patch = {1, 1, 1},
          .channels = 32,
          .text_dim = 3584,
          .condition_channels = 33,
          .image_dim = 1152,
          .own = {{"glyph_dim", 1472},
                  {"refiner_blocks", 2},
                  {"rope_base", 256},
                  {"rope_time", 16},
                  {"rope_height", 56},
                  {"rope_width", 56},
                  {"target_size", kSize480p}}};
}

// Returns the name in Tencent's release, which stores a block's Q, K and V weights separately.
std::string TencentName(const std::string& name) {
  if (name.starts_with("transformer_blocks.")) {
    return Renamed(name, {{"^transformer_blocks", "double_blocks"},
                          {".norm1.", ".img_mod."},
                          {".norm1_context.", ".txt_mod."},
                          {".attn.to_out.0", ".img_attn_proj"},
                          {".attn.to_add_out", ".txt_attn_proj"},
                          {".attn.to_", ".img_attn_"},
                          {".attn.add_q_proj", ".txt_attn_q"},
                          {".attn.add_k_proj", ".txt_attn_k"},
                          {".attn.add_v_proj", ".txt_attn_v"},
                          {".attn.norm_q", ".img_attn_q_norm"},
                          {".attn.norm_k", ".img_attn_k_norm"},
                          {".attn.norm_added_q", ".txt_attn_q_norm"},
                          {".attn.norm_added_k", ".txt_attn_k_norm"},
                          {".ff.", ".img_mlp."},
                          {".ff_context.", ".txt_mlp."},
                          {".net.0.proj", ".fc1"},
                          {".net.2", ".fc2"}});
  }
  return Renamed(name, {{"^time_embed.timestep_embedder.linear_1", "time_in.mlp.0"},
                        {"^time_embed.timestep_embedder.linear_2", "time_in.mlp.2"},
                        {"^context_embedder.", "txt_in."},
                        {".time_text_embed.timestep_embedder.linear_1", ".t_embedder.mlp.0"},
                        {".time_text_embed.timestep_embedder.linear_2", ".t_embedder.mlp.2"},
                        {".time_text_embed.text_embedder", ".c_embedder"},
                        {".proj_in", ".input_embedder"},
                        {".token_refiner.refiner_blocks", ".individual_token_refiner.blocks"},
                        {".attn.to_out.0", ".self_attn_proj"},
                        {".attn.to_", ".self_attn_"},
                        {".ff.net.0.proj", ".mlp.fc1"},
                        {".ff.net.2", ".mlp.fc2"},
                        {".norm_out.linear", ".adaLN_modulation.1"},
                        {"^context_embedder_2.norm", "byt5_in.layernorm"},
                        {"^context_embedder_2.linear_", "byt5_in.fc"},
                        {"^image_embedder.norm_in", "vision_in.proj.0"},
                        {"^image_embedder.linear_1", "vision_in.proj.1"},
                        {"^image_embedder.linear_2", "vision_in.proj.3"},
                        {"^image_embedder.norm_out", "vision_in.proj.4"},
                        {"^x_embedder", "img_in"},
                        {"^cond_type_embed", "cond_type_embedding"},
                        {"^norm_out.linear", "final_layer.adaLN_modulation.1"},
                        {"^proj_out", "final_layer.linear"}});
}

// Converts Tencent's name to the name in a file that fuses the Q, K and V weights.
StoredName Fused(const std::string& tencent_name) {
  const std::string name = tencent_name + ".";
  for (const int64_t part : {0, 1, 2}) {
    const std::string apart = std::string("_attn_") + "qkv"[part] + ".";
    if (!absl::StrContains(name, apart)) continue;
    std::string fused = Renamed(name, {{apart, "_attn_qkv."}});
    fused.pop_back();
    return {fused, 3, {part}};
  }
  // Tencent's final layer stores the shift before the scale, and diffusers stores the scale first.
  if (name.starts_with("final_layer.adaLN_modulation")) return {tencent_name, 2, {1, 0}};
  return {tencent_name};
}

StoredName InComfyUi(StoredName fused) {
  fused.name = Renamed(fused.name, {{".mlp.0.", ".in_layer."},
                                    {".mlp.2.", ".out_layer."},
                                    {".c_embedder.linear_1", ".c_embedder.in_layer"},
                                    {".c_embedder.linear_2", ".c_embedder.out_layer"},
                                    {"_mod.linear", "_mod.lin"},
                                    {"_attn_qkv", "_attn.qkv"},
                                    {"_attn_proj", "_attn.proj"},
                                    {"_attn_q_norm", "_attn.norm.query_norm"},
                                    {"_attn_k_norm", "_attn.norm.key_norm"},
                                    {"mlp.fc1", "mlp.0"},
                                    {"mlp.fc2", "mlp.2"}});
  return fused;
}

void CheckChannels(const ModelShape& shape, int64_t inputs) {
  if (inputs == shape.channels + shape.condition_channels) return;
  throw JsonError(absl::StrCat("it takes ", inputs,
                               " channels; allowed: ", shape.channels + shape.condition_channels,
                               ", which rules out the super-resolution models"));
}

class HunyuanVideoDescription : public Family {
  std::string name() const override { return kName; }
  std::string diffusers_class() const override { return "HunyuanVideo15Transformer3DModel"; }
  std::string original_class() const override { return "HunyuanVideo_1_5_DiffusionTransformer"; }
  std::vector<Preset> Presets() const override { return {{kName, Released()}}; }

  ModelShape Completed(ModelShape shape) const override {
    shape.condition_channels = shape.channels + 1;
    const int64_t side = shape.head_dim * 7 / 32 * 2;
    shape.own["rope_time"] = shape.head_dim - 2 * side;
    shape.own["rope_height"] = shape.own["rope_width"] = side;
    return shape;
  }

  ModelShape FromConfig(const JsonField& config) const override {
    if (config["use_meanflow"].present() && config["use_meanflow"].Boolean()) {
      throw JsonError(absl::StrCat("use_meanflow is set: ", kMeanFlow));
    }
    if (config["qk_norm"].String() != "rms_norm") config["qk_norm"].Refuse("rms_norm");
    const auto size = [&](const std::string& key) { return config[key].Integer(1, 1 << 15); };
    ModelShape shape = Released();
    shape.blocks = config["num_layers"].Integer(1, 256);
    shape.heads = config["num_attention_heads"].Integer(1, 128);
    shape.head_dim = config["attention_head_dim"].Integer(2, 256);
    const double ratio = config["mlp_ratio"].Number();
    if (!(ratio * shape.width() >= 1 && ratio <= 1024)) config["mlp_ratio"].Refuse("up to 1024");
    shape.ffn_dim = static_cast<int64_t>(ratio * shape.width());
    const int64_t side = config["patch_size"].Integer(1, 64);
    shape.patch = {config["patch_size_t"].Integer(1, 64), side, side};
    shape.channels = size("out_channels");
    shape.text_dim = size("text_embed_dim");
    shape.image_dim = size("image_embed_dim");
    shape = Completed(shape);
    CheckChannels(shape, size("in_channels"));

    const std::string task = config["task_type"].String();
    if (task != "t2v" && task != "i2v") config["task_type"].Refuse("t2v, i2v");
    shape.image_to_video = task == "i2v";
    const std::vector<int64_t> axes = config["rope_axes_dim"].Integers(2, 256);
    if (axes.size() != 3 || axes[0] + axes[1] + axes[2] != shape.head_dim ||
        (axes[0] | axes[1] | axes[2]) % 2 != 0) {
      config["rope_axes_dim"].Refuse("three even numbers that add up to attention_head_dim");
    }
    if (config["rope_theta"].Number() <= 1) config["rope_theta"].Refuse("a number above 1");
    shape.own = {{"glyph_dim", size("text_embed_2_dim")},
                 {"refiner_blocks", config["num_refiner_layers"].Integer(0, 64)},
                 {"rope_base", config["rope_theta"].Number()},
                 {"rope_time", axes[0]},
                 {"rope_height", axes[1]},
                 {"rope_width", axes[2]},
                 {"target_size", size("target_size")}};
    return shape;
  }

  std::string ToConfig(const ModelShape& shape) const override {
    // Loaders compute the MLP's size as floor(ratio * width), so the ratio must not round down.
    double ratio = static_cast<double>(shape.ffn_dim) / shape.width();
    if (ratio * shape.width() < shape.ffn_dim) ratio = std::nextafter(ratio, INFINITY);
    const nlohmann::json config = {{"_class_name", diffusers_class()},
                                   {"attention_head_dim", shape.head_dim},
                                   {"image_embed_dim", shape.image_dim},
                                   {"in_channels", shape.channels + shape.condition_channels},
                                   {"mlp_ratio", ratio},
                                   {"num_attention_heads", shape.heads},
                                   {"num_layers", shape.blocks},
                                   {"num_refiner_layers", shape.own_size("refiner_blocks")},
                                   {"out_channels", shape.channels},
                                   {"patch_size", shape.patch[1]},
                                   {"patch_size_t", shape.patch[0]},
                                   {"qk_norm", "rms_norm"},
                                   {"rope_axes_dim",
                                    {shape.own_size("rope_time"), shape.own_size("rope_height"),
                                     shape.own_size("rope_width")}},
                                   {"rope_theta", shape.own.at("rope_base")},
                                   {"target_size", shape.own_size("target_size")},
                                   {"task_type", shape.image_to_video ? "i2v" : "t2v"},
                                   {"text_embed_2_dim", shape.own_size("glyph_dim")},
                                   {"text_embed_dim", shape.text_dim},
                                   {"use_meanflow", false}};
    return config.dump(2) + "\n";
  }

  // The tensors do not show whether the model is text- or image-to-video, so the data decides.
  std::optional<ModelShape> FromTensors(const TensorShapes& shapes,
                                        int64_t /*heads*/) const override {
    const std::string patches = "x_embedder.proj.weight";
    if (shapes(patches).empty() || shapes("cond_type_embed.weight").empty()) return std::nullopt;
    if (!shapes("time_r_in.mlp.0.weight").empty()) throw JsonError(kMeanFlow);
    ModelShape shape = Released();
    shape.blocks = CountBlocks(shapes, "transformer_blocks.", ".attn.to_q.weight");
    shape.head_dim = SizeOf(shapes, "transformer_blocks.0.attn.norm_q.weight", 0);
    shape.heads = SizeOf(shapes, patches, 0) / shape.head_dim;
    shape.ffn_dim = SizeOf(shapes, "transformer_blocks.0.ff.net.0.proj.weight", 0);
    for (size_t axis = 0; axis < 3; ++axis) shape.patch[axis] = SizeOf(shapes, patches, 2 + axis);
    shape.channels = SizeOf(shapes, "proj_out.weight", 0) / shape.patch_cells();
    shape.text_dim = SizeOf(shapes, "context_embedder.proj_in.weight", 1);
    shape.image_dim = SizeOf(shapes, "image_embedder.norm_in.weight", 0);
    shape.own["glyph_dim"] = SizeOf(shapes, "context_embedder_2.norm.weight", 0);
    shape.own["refiner_blocks"] =
        CountBlocks(shapes, "context_embedder.token_refiner.refiner_blocks.", ".norm1.weight");
    shape = Completed(shape);
    CheckChannels(shape, SizeOf(shapes, patches, 1));
    return shape;
  }

  std::vector<StoredName> OtherNames(const std::string& name) const override {
    const std::string tencent = TencentName(name);
    const StoredName fused = Fused(tencent);
    StoredName older_comfy_ui = InComfyUi(fused);
    older_comfy_ui.name = Renamed(older_comfy_ui.name, {{"_norm.weight", "_norm.scale"}});
    return {fused, {tencent}, InComfyUi(fused), older_comfy_ui};
  }

  std::vector<LoraFormat> LoraFormats() const override {
    return {{.key = [](const std::string& name) { return StoredName{"transformer." + name}; }},
            {"comfyui", [](const std::string& name) {
               StoredName key = InComfyUi(Fused(TencentName(name)));
               key.name.insert(0, "diffusion_model.");
               return key;
             }}};
  }

  std::vector<BlockLayer> Layers(const ModelShape& shape) const override {
    const int64_t width = shape.width();
    std::vector<BlockLayer> layers;
    for (const char* layer : {"to_q", "to_k", "to_v", "to_out.0"}) {
      layers.push_back({absl::StrCat("attn.", layer), "self_attention", width, width});
    }
    for (const char* layer : {"add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"}) {
      layers.push_back({absl::StrCat("attn.", layer), "context_attention", width, width});
    }
    for (const auto& [mlp, group] :
         {std::pair("ff", "mlp"), std::pair("ff_context", "context_mlp")}) {
      layers.push_back({absl::StrCat(mlp, ".net.0.proj"), group, width, shape.ffn_dim});
      layers.push_back({absl::StrCat(mlp, ".net.2"), group, shape.ffn_dim, width});
    }
    return layers;
  }

  ModelProfile Profile(const ModelShape& shape) const override {
    constexpr int64_t kUsualTextTokens = 256;
    constexpr int64_t kImageTokens = 729;
    const int64_t width = shape.width();
    const auto linear = [](int64_t inputs, int64_t outputs) { return (inputs + 1) * outputs; };
    ModelProfile profile{
        .block_parameters = 2 * linear(width, 6 * width) + 4 * shape.head_dim,
        .multiply_adds = static_cast<double>(width) * (4 * width + 2 * shape.ffn_dim),
        .before_attention = 6,
        .after_attention = 2,
        .tensor_exchanges = 2,
        .global_tokens = kUsualTextTokens + (shape.image_to_video ? kImageTokens : 0)};
    for (const BlockLayer& layer : Layers(shape)) {
      profile.block_parameters += linear(layer.inputs, layer.outputs);
    }
    const int64_t time = linear(kTimeFeatures, width) + linear(width, width);
    const int64_t refiner_block = 4 * width + 4 * linear(width, width) + linear(width, 2 * width) +
                                  linear(width, kRefinerMlpRatio * width) +
                                  linear(kRefinerMlpRatio * width, width);
    const int64_t refiner = time + 2 * linear(shape.text_dim, width) + linear(width, width) +
                            shape.own_size("refiner_blocks") * refiner_block;
    const int64_t glyph_dim = shape.own_size("glyph_dim");
    const int64_t glyphs = 2 * glyph_dim + linear(glyph_dim, kGlyphHidden) +
                           linear(kGlyphHidden, kGlyphHidden + width);
    const int64_t image =
        2 * (shape.image_dim + width) + linear(shape.image_dim, shape.image_dim + width);
    const int64_t inputs = (shape.channels + shape.condition_channels) * shape.patch_cells();
    profile.precise_parameters = 2 * time + linear(width, 2 * width);
    profile.other_parameters = time + refiner + glyphs + image + 3 * width + linear(inputs, width) +
                               linear(width, 2 * width + shape.patch_values());
    return profile;
  }

  Recipe RecipeFor(const ModelShape& shape, bool /*two_experts*/) const override {
    const double shift_at_720p = shape.image_to_video ? 7 : 9;
    return {.shift = shape.own_size("target_size") > kSize480p ? shift_at_720p : 5,
            .training_shift = 3,
            .guidance = 6};
  }

  std::vector<std::string> Inputs(const ModelShape& shape) const override {
    if (!shape.image_to_video) return {kTextInput, kGlyphInput};
    return {kTextInput, kGlyphInput, kConditionInput, kImageInput};
  }
};

}  // namespace

const Family& HunyuanVideoFamily() {
  static const HunyuanVideoDescription family;
  return family;
}

}  // namespace dsv
