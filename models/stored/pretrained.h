// What a pretrained model's files say about it. No weights are read.

#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/family.h"

namespace dsv {

struct Pretrained {
  // Files or folders: one, or the high-noise expert and then the low-noise one.
  std::vector<std::filesystem::path> transformers;
  ModelShape shape;  // Of each.
  // No configuration says whether it takes an image, and its tensors would serve either way.
  bool either_task = false;
  Recipe recipe;
};

// `path` is a diffusers pipeline or its transformer, a release in the makers' own layout, or a
// safetensors file. `low_noise` names a second expert in the last three ways, or is empty.
// Anything else is INVALID_ARGUMENT, and is refused by name.
absl::StatusOr<Pretrained> ReadPretrained(const std::filesystem::path& path,
                                          const std::filesystem::path& low_noise = {});

// The shape in a config.json of diffusers'.
absl::StatusOr<ModelShape> ReadModelConfig(const std::filesystem::path& file);

// The diffusers pipeline that `path` is, or lies in; empty if there is none.
std::filesystem::path PipelineOf(const std::filesystem::path& path);

}  // namespace dsv
