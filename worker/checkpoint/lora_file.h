// LoRA files: written for diffusers and ComfyUI, and read in the spellings of other trainers too.
// Faults throw JobError.

#pragma once

#include <filesystem>

#include "models/family.h"
#include "models/model.h"
#include "worker/engine/weights/weight_source.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

// The adapters of `model`, such that it computes what it would with the file applied. Layers and
// ranks that the file lacks come from `fresh`. A tensor that would be left out is refused.
WeightSource ReadLoraFile(const std::filesystem::path& file, const model::Model& model,
                          const model::LoraOptions& lora, const WeightSource& fresh);

// The adapters of `model` in fp32. Readers take a missing alpha as a scale of 1, so `scale` is
// folded into B.
TensorMap LoraTensors(const model::Model& model, double scale, const WeightSource& source,
                      const LoraFormat& format);

}  // namespace dsv::trainer
