// The config.json of diffusers' WanTransformer3DModel.

#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "models/presets.h"

namespace dsv {

// The folder with the transformer's files: `pretrained` itself, or a pipeline's `transformer`.
std::filesystem::path TransformerFolder(const std::filesystem::path& pretrained);

// Refuses, by name, anything but a text-to-video model with one transformer.
absl::StatusOr<ModelShape> ReadModelConfig(const std::filesystem::path& pretrained);

std::string ModelConfigJson(const ModelShape& shape);

}  // namespace dsv
