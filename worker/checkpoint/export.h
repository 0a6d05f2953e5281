// Writes a checkpoint's weights in the forms that other programs load. Errors throw JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "dsv/v1/checkpoint.pb.h"
#include "models/model.h"
#include "models/presets.h"
#include "worker/checkpoint/weight_changes.h"
#include "worker/engine/weights/weight_source.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

struct ExportTarget {
  std::filesystem::path folder;
  // If this is not empty, each model is one file with this stem, instead of a diffusers folder.
  std::string stem;
  at::ScalarType dtype = at::kFloat;
  int64_t max_file_bytes = 0;
  bool for_comfyui = false;  // Write only what ComfyUI loads.
};

// Exports one trained transformer. A model with high-noise and low-noise experts has two.
class Exporter {
 public:
  Exporter(const v1::CheckpointState& state, const ModelShape& shape, ExpertSpec expert);

  const model::Model& model() const { return *model_; }

  // Returns a parameter whose change in `frozen` diffusers may not apply from a LoRA file, or "" if
  // there is none. `frozen` is JobWeights::frozen_lora.
  std::string FindChangeDiffusersMisses(const WeightChanges& frozen) const;
  // Writes one LoRA file for each format that the model's family supports, or only ComfyUI's if
  // diffusers would miss a change. `source` only has to supply the adapters.
  void WriteLora(const WeightSource& source, const WeightChanges& frozen,
                 const ExportTarget& target) const;
  // Writes the whole model, with its LoRA merged in if it has one.
  void WriteModel(const WeightSource& source, const ExportTarget& target) const;
  // Writes the state that sparse inference needs, if the job has any: the predictors of attention
  // scores, and the heads' densities.
  void WriteAttention(const TensorMap& attention, const ExportTarget& target) const;

 private:
  const v1::CheckpointState& state_;
  ExpertSpec expert_;
  model::LoraOptions lora_;
  std::unique_ptr<model::Model> model_;
};

}  // namespace dsv::trainer
