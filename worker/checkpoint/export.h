// Writes a checkpoint's weights in the forms that other programs load. Faults throw JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "models/model.h"
#include "models/presets.h"
#include "worker/engine/weights/weight_source.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

struct ExportTarget {
  std::filesystem::path folder;
  // If not empty, each model is one file that is named after this, in place of diffusers' names.
  std::string stem;
  at::ScalarType dtype = at::kFloat;
  int64_t max_file_bytes = 0;
};

// One expert that has learnt.
class Exporter {
 public:
  Exporter(const v1::CheckpointState& state, const ModelShape& shape, ExpertSpec expert);

  const model::Model& model() const { return *model_; }

  // A file for each of the family's formats. `source` need only give the adapters.
  void WriteLora(const WeightSource& source, const ExportTarget& target) const;
  // With its LoRA, if it has one, added in.
  void WriteModel(const WeightSource& source, const ExportTarget& target) const;
  // DSV's predictors and budgets, for sparse inference; nothing if the job had none.
  void WriteAttention(const TensorMap& attention, const ExportTarget& target) const;

 private:
  at::Tensor Merged(const WeightSource& source, size_t index) const;

  const v1::CheckpointState& state_;
  ExpertSpec expert_;
  model::LoraOptions lora_;
  std::unique_ptr<model::Model> model_;
};

}  // namespace dsv::trainer
