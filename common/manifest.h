// The index of a folder that `dsv prepare` wrote. docs/formats.md describes the file.

#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv {

enum class DataSpace { kPixel, kLatent };

// A clip's size in the data's own cells: pixels or latents.
struct ClipShape {
  int64_t frames = 0;
  int64_t height = 0;
  int64_t width = 0;

  auto operator<=>(const ClipShape&) const = default;
};

struct ManifestClip {
  std::string source;
  std::string caption;
  std::string file;  // Relative to the folder, and never outside it.
  ClipShape shape;
  double fps = 0;  // 0 if unknown, as for a still image.
  bool validation = false;
};

struct Manifest {
  DataSpace space = DataSpace::kPixel;
  std::string model;             // Whose encoders made the data; empty in pixel space.
  ClipShape stride = {1, 1, 1};  // Pixels in one cell.
  int64_t channels = 0;
  int64_t text_dim = 0;
  int64_t text_tokens = 0;
  std::string empty_text;           // The file that holds the empty caption's embedding.
  std::vector<ManifestClip> clips;  // At least one is for training.
};

// Anything malformed, or of a newer version, is InvalidArgument with the key and its value.
absl::StatusOr<Manifest> ParseManifest(std::string_view json);

// Reads `folder`/manifest.json; NotFound if there is none. It does not open the clips.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder);

}  // namespace dsv
