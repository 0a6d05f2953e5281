#include "common/manifest.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/json_fields.h"

namespace dsv {
namespace {

// Small enough that the product of a clip's four sizes cannot overflow.
constexpr int64_t kMaxSize = 1 << 15;

// Whether `field` holds `second` rather than `first`.
bool IsSecond(const JsonField& field, const std::string& first, const std::string& second) {
  const std::string text = field.String();
  if (text != first && text != second) field.Refuse(absl::StrCat(first, ", ", second));
  return text == second;
}

ManifestClip ToClip(const JsonField& field, int64_t channels) {
  const std::vector<int64_t> shape = field["shape"].Integers(1, kMaxSize);
  if (shape.size() != 4 || shape[0] != channels) {
    field["shape"].Refuse(absl::StrCat("[", channels, ", frames, height, width]"));
  }
  const double fps = field["fps"].present() ? field["fps"].Number() : 0;
  if (fps < 0) field["fps"].Refuse("0 or more");
  return {.source = field["source"].String(),
          .caption = field["caption"].String(),
          .file = field["file"].RelativePath(),
          .shape = {shape[1], shape[2], shape[3]},
          .fps = fps,
          .validation = IsSecond(field["split"], "train", "validation")};
}

Manifest ToManifest(const nlohmann::json& document) {
  const JsonField root(document);
  CheckFormat(root, "dsv-prepared", 1);
  Manifest manifest{
      .space = IsSecond(root["space"], "pixel", "latent") ? DataSpace::kLatent : DataSpace::kPixel,
      .model = root["model"].present() ? root["model"].String() : "",
      .channels = root["channels"].Integer(1, kMaxSize),
      .text_dim = root["text_dim"].Integer(1, kMaxSize),
      .text_tokens = root["text_tokens"].Integer(1, kMaxSize),
      .empty_text = root["empty_text"].RelativePath()};
  if (const JsonField field = root["stride"]; field.present()) {
    const std::vector<int64_t> stride = field.Integers(1, kMaxSize);
    if (stride.size() != 3) field.Refuse("[frames, height, width]");
    manifest.stride = {stride[0], stride[1], stride[2]};
  }
  for (const JsonField& clip : root["clips"].Elements()) {
    manifest.clips.push_back(ToClip(clip, manifest.channels));
  }
  if (std::ranges::all_of(manifest.clips, &ManifestClip::validation)) {
    throw JsonError("it lists no clip for training");
  }
  return manifest;
}

}  // namespace

absl::StatusOr<Manifest> ParseManifest(std::string_view json) {
  try {
    return ToManifest(ParseJson(json));
  } catch (const JsonError& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "manifest.json";
  if (std::error_code error; !std::filesystem::exists(file, error) && !error) {
    return absl::NotFoundError(absl::StrCat(
        folder.string(), " has no manifest.json; `dsv prepare` makes a folder to train on"));
  }
  try {
    return ToManifest(ReadJsonFile(file));
  } catch (const JsonError& error) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), ": ", error.what()));
  }
}

}  // namespace dsv
