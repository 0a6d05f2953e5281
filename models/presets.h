// From what a job says about its model to the model's sizes. Nothing here needs LibTorch.

#pragma once

#include <array>
#include <cstdint>

#include "absl/status/statusor.h"
#include "common/manifest.h"
#include "dsv/v1/training_spec.pb.h"

namespace dsv {

// Every size of a Wan transformer.
struct ModelShape {
  int64_t blocks = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t ffn_dim = 0;
  std::array<int64_t, 3> patch = {1, 2, 2};  // Frames, height, width.
  int64_t channels = 16;
  int64_t text_dim = 4096;
  int64_t time_features = 256;
  double epsilon = 1e-6;

  int64_t width() const { return heads * head_dim; }
  int64_t patch_values() const { return channels * patch[0] * patch[1] * patch[2]; }
  bool operator==(const ModelShape&) const = default;
};

// Sets every size of `spec`: from the config.json of `pretrained`, or else from its own sizes over
// its preset's. With neither, the preset is `small` on GPUs and `tiny` on CPUs. Those two take
// larger patches of pixels than of latents. Resolving the result again changes nothing.
absl::StatusOr<v1::ModelSpec> ResolveModel(const v1::ModelSpec& spec, bool on_gpu,
                                           DataSpace space = DataSpace::kPixel);

// The shape of a resolved spec on `data`. It fails if a pretrained model does not suit the data.
absl::StatusOr<ModelShape> ShapeForData(const v1::ModelSpec& resolved, const Manifest& data);

// The same with no data at hand, assuming Wan's latents and text encoder.
ModelShape NominalShape(const v1::ModelSpec& resolved);

int64_t CountBlockParameters(const ModelShape& shape);  // Of one block.
int64_t CountParameters(const ModelShape& shape);

// A clip's tokens along each axis. A side is cropped to whole patches, or padded to one.
ClipShape TokenGrid(const ModelShape& shape, const ClipShape& clip);

// Tokens in the largest clip.
int64_t MaxTokens(const ModelShape& shape, const Manifest& data);

}  // namespace dsv
