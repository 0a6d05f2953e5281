#include "models/presets.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job_spec.h"
#include "common/status_macros.h"
#include "models/wan/config.h"

namespace dsv {
namespace {

struct Preset {
  const char* name;
  ModelShape shape;
  // Without a VAE to shrink the video, a token has to cover more of it.
  std::array<int64_t, 3> pixel_patch = {1, 2, 2};
};

// A model narrower than a patch's values cannot reproduce the noise in it, so `tiny` is 128 wide
// for its 96. The MLPs of the paper's three models are sized to give their parameter counts.
constexpr Preset kPresets[] = {
    {"tiny", {.blocks = 2, .heads = 4, .head_dim = 32, .ffn_dim = 256}, {2, 4, 4}},
    {"small", {.blocks = 8, .heads = 4, .head_dim = 128, .ffn_dim = 2048}, {2, 4, 4}},
    {"wan-1.3b", {.blocks = 30, .heads = 12, .head_dim = 128, .ffn_dim = 8960}},
    {"wan-5b", {.blocks = 30, .heads = 24, .head_dim = 128, .ffn_dim = 14336, .channels = 48}},
    {"wan-14b", {.blocks = 40, .heads = 40, .head_dim = 128, .ffn_dim = 13824}},
    {"dsv-0.8b", {.blocks = 28, .heads = 12, .head_dim = 96, .ffn_dim = 7680}},
    {"dsv-2.7b", {.blocks = 32, .heads = 16, .head_dim = 128, .ffn_dim = 12288}},
    {"dsv-30b", {.blocks = 42, .heads = 24, .head_dim = 256, .ffn_dim = 32768}},
};

const Preset* FindPreset(const std::string& name) {
  const auto* found = std::ranges::find(kPresets, name, &Preset::name);
  return found == std::end(kPresets) ? nullptr : found;
}

v1::ModelSpec WithMissingSizes(v1::ModelSpec spec, const ModelShape& shape) {
  if (!spec.has_blocks()) spec.set_blocks(shape.blocks);
  if (!spec.has_heads()) spec.set_heads(shape.heads);
  if (!spec.has_head_dim()) spec.set_head_dim(shape.head_dim);
  if (!spec.has_ffn_dim()) spec.set_ffn_dim(shape.ffn_dim);
  if (spec.patch_size().empty()) {
    spec.mutable_patch_size()->Add(shape.patch.begin(), shape.patch.end());
  }
  return spec;
}

absl::StatusOr<v1::ModelSpec> ResolvePretrained(const v1::ModelSpec& spec) {
  if (spec.has_preset()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "model.preset is ", spec.preset(), ", but model.pretrained fixes every size; give one"));
  }
  const absl::StatusOr<ModelShape> shape = ReadModelConfig(spec.pretrained());
  if (!shape.ok()) return shape.status();
  v1::ModelSpec resolved = WithMissingSizes(spec, *shape);
  const std::array<std::string, 3> sizes[] = {
      {"blocks", absl::StrCat(resolved.blocks()), absl::StrCat(shape->blocks)},
      {"heads", absl::StrCat(resolved.heads()), absl::StrCat(shape->heads)},
      {"head_dim", absl::StrCat(resolved.head_dim()), absl::StrCat(shape->head_dim)},
      {"ffn_dim", absl::StrCat(resolved.ffn_dim()), absl::StrCat(shape->ffn_dim)},
      {"patch_size", absl::StrJoin(resolved.patch_size(), ","), absl::StrJoin(shape->patch, ",")}};
  for (const auto& [key, given, fixed] : sizes) {
    if (given != fixed) {
      return absl::InvalidArgumentError(
          absl::StrCat("model.", key, " is ", given, ", but model.pretrained fixes it at ", fixed));
    }
  }
  return resolved;
}

}  // namespace

absl::StatusOr<v1::ModelSpec> ResolveModel(const v1::ModelSpec& spec, bool on_gpu,
                                           DataSpace space) {
  DSV_RETURN_IF_ERROR(CheckPatchSize(spec));
  if (!spec.pretrained().empty()) return ResolvePretrained(spec);

  v1::ModelSpec named = spec;
  if (!named.has_preset()) named.set_preset(on_gpu ? "small" : "tiny");
  const Preset* preset = FindPreset(named.preset());
  if (preset == nullptr) {
    const auto name = [](std::string* text, const Preset& each) { text->append(each.name); };
    return absl::InvalidArgumentError(absl::StrCat(
        "model.preset is ", named.preset(), "; allowed: ", absl::StrJoin(kPresets, ", ", name)));
  }
  ModelShape shape = preset->shape;
  if (space == DataSpace::kPixel) shape.patch = preset->pixel_patch;
  return WithMissingSizes(named, shape);
}

absl::StatusOr<ModelShape> ShapeForData(const v1::ModelSpec& resolved, const Manifest& data) {
  if (resolved.pretrained().empty()) {
    ModelShape shape = NominalShape(resolved);
    shape.channels = data.channels;
    shape.text_dim = data.text_dim;
    return shape;
  }
  absl::StatusOr<ModelShape> shape = ReadModelConfig(resolved.pretrained());
  if (shape.ok() && (shape->channels != data.channels || shape->text_dim != data.text_dim)) {
    return absl::InvalidArgumentError(
        absl::StrCat("model.pretrained takes ", shape->channels, " channels and text of width ",
                     shape->text_dim, ", but the data has ", data.channels, " and ", data.text_dim,
                     "; prepare the clips with `--model` naming the same model"));
  }
  return shape;
}

ModelShape NominalShape(const v1::ModelSpec& resolved) {
  const Preset* preset = FindPreset(resolved.preset());
  ModelShape shape = preset == nullptr ? ModelShape() : preset->shape;
  shape.blocks = resolved.blocks();
  shape.heads = resolved.heads();
  shape.head_dim = resolved.head_dim();
  shape.ffn_dim = resolved.ffn_dim();
  if (resolved.patch_size_size() == 3)
    std::ranges::copy(resolved.patch_size(), shape.patch.begin());
  return shape;
}

int64_t CountBlockParameters(const ModelShape& shape) {
  const int64_t width = shape.width();
  const int64_t attention = 4 * (width + 1) * width + 2 * width;
  const int64_t mlp = (width + 1) * shape.ffn_dim + (shape.ffn_dim + 1) * width;
  const int64_t norm_and_table = 2 * width + 6 * width;
  return 2 * attention + mlp + norm_and_table;
}

int64_t CountParameters(const ModelShape& shape) {
  const int64_t width = shape.width();
  const int64_t patches = (shape.patch_values() + 1) * width;
  const int64_t time = (shape.time_features + 1) * width + (width + 1) * 7 * width;
  const int64_t text = (shape.text_dim + 1) * width + (width + 1) * width;
  const int64_t head = 2 * width + (width + 1) * shape.patch_values();
  return patches + time + text + head + shape.blocks * CountBlockParameters(shape);
}

ClipShape TokenGrid(const ModelShape& shape, const ClipShape& clip) {
  return {.frames = std::max<int64_t>(1, clip.frames / shape.patch[0]),
          .height = std::max<int64_t>(1, clip.height / shape.patch[1]),
          .width = std::max<int64_t>(1, clip.width / shape.patch[2])};
}

int64_t MaxTokens(const ModelShape& shape, const Manifest& data) {
  int64_t most = 0;
  for (const Bucket& bucket : data.buckets) {
    const ClipShape grid = TokenGrid(shape, bucket.shape);
    most = std::max(most, grid.frames * grid.height * grid.width);
  }
  return most;
}

}  // namespace dsv
