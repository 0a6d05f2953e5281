// The weights that a job starts from. Errors throw JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>

#include "attention/exchange/process_group.h"
#include "models/model.h"
#include "worker/engine/weights/weight_source.h"

namespace dsv::trainer {

WeightSource RandomWeights(uint64_t seed);

// Supplies every parameter of `model` except the LoRA adapters, from a file or folder in any format
// that StoredTensors reads. A missing, misshapen or unused tensor is an error.
WeightSource PretrainedWeights(const std::filesystem::path& path, const model::Model& model);

// A checksum of a model's weights. It does not depend on the files that they came from, or on how
// they are sharded.
class WeightFingerprint {
 public:
  explicit WeightFingerprint(at::Device device);

  // Wraps `source` so that the values read from it are moved to the device and added to the
  // checksum. Each value must be read exactly once, by one rank.
  WeightSource Watch(WeightSource source) const;
  // Returns the checksum, which is never 0. Every rank must call this.
  uint64_t Finish(const attention::ProcessGroup& ranks) const;

 private:
  at::Tensor sum_;
};

}  // namespace dsv::trainer
