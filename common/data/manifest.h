// The summary of a folder that `dsv prepare` wrote. docs/data.md describes its files.

#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv {

enum class DataSpace { kPixel, kLatent };

// A clip's size in cells. A cell is a latent position, or a pixel if the data has no VAE.
struct ClipShape {
  int64_t frames = 0;
  int64_t height = 0;
  int64_t width = 0;

  int64_t volume() const { return frames * height * width; }
  auto operator<=>(const ClipShape&) const = default;
};

struct ManifestClip {
  std::string caption;
  std::string file;  // Relative to the folder, and never outside it.
  ClipShape shape;
  double fps = 0;  // 0 if unknown, as for a still image.
};

struct Bucket {
  ClipShape shape;
  int64_t clips = 0;
};

// A manifest without its list of clips, so it stays small however many clips there are.
struct Manifest {
  DataSpace space = DataSpace::kPixel;
  std::string model;             // The model whose encoders made the data. It is empty for pixels.
  ClipShape stride = {1, 1, 1};  // Pixels in one cell.
  int64_t channels = 0;
  int64_t text_dim = 0;
  int64_t text_tokens = 0;
  std::string empty_text;  // The file that holds the empty caption's embedding.
  std::string trigger;     // The trigger phrase that was put before each caption.
  // The names of the extra tensors in a clip's file: per-clip tensors other than `video`, and
  // per-caption tensors other than `text`.
  std::vector<std::string> clip_tensors;
  std::vector<std::string> caption_tensors;

  std::string fingerprint;  // A hash of the clips' contents, order, splits and repeats.
  std::vector<Bucket> buckets;
  int64_t training_draws = 0;  // Training clips, each counted with its repeats; at least 1.
  int64_t validation_clips = 0;
  ManifestClip example;  // The first training clip of the commonest shape, preferring videos.
};

class ClipList;

struct PreparedData {
  Manifest manifest;
  std::shared_ptr<const ClipList> clips;
};

struct ManifestOptions {
  // The version to open, if the folder still has it; otherwise the newest is opened.
  std::string fingerprint;
  // The most clips to list for a folder that has no index, since its list must be kept in memory.
  int64_t max_clips_kept = std::numeric_limits<int64_t>::max();
};

// Reads `folder`/manifest.json; NotFound if there is none. Anything malformed, or of a newer
// version, is InvalidArgument with the key and its value. It reads a few kilobytes, unless the
// file was edited or has format version 1. It does not open the clips.
absl::StatusOr<PreparedData> OpenPreparedData(const std::filesystem::path& folder,
                                              const ManifestOptions& options = {});

}  // namespace dsv
