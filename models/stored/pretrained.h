// Reads a pretrained model's shape and settings from its files, without loading the weights.

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dsv/v1/training_spec.pb.h"
#include "models/family.h"

namespace dsv {

struct Pretrained {
  // The file or folder of each transformer. If there are two, the high-noise expert is first.
  std::vector<std::filesystem::path> transformers;
  ModelShape shape;  // Both experts have the same shape.
  // True if the files do not say whether the model is image-to-video. The data then decides.
  bool either_task = false;
  // With `either_task`: whether the model's name or original configuration says image-to-video.
  std::optional<bool> named_for_images;
  Recipe recipe;
};

// `spec.pretrained` is a diffusers pipeline or its transformer, a release in the makers' own
// layout, or a safetensors file. `spec.pretrained_low_noise` may name a second expert. If
// `spec.experts` is set, a lone transformer is taken to be one of two experts. Anything else is
// INVALID_ARGUMENT, with a message that says what it is.
absl::StatusOr<Pretrained> ReadPretrained(const v1::ModelSpec& spec);

// Returns "high" or "low" if the name of a model or of a LoRA says which expert it is. The two
// experts' tensors have the same shapes, so only a name can tell them apart.
std::string ExpertNamedBy(std::filesystem::path path);

// Reads the shape from a diffusers config.json.
absl::StatusOr<ModelShape> ReadModelConfig(const std::filesystem::path& file);

// Returns the diffusers pipeline folder that is or contains `path`, or an empty path.
std::filesystem::path PipelineOf(const std::filesystem::path& path);

}  // namespace dsv
