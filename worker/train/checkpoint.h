// A checkpoint's folder; docs/formats.md describes it. Faults throw JobError.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "common/model_presets.h"
#include "dsv/v1/checkpoint.pb.h"
#include "worker/data/safetensors.h"
#include "worker/data/tensor_files.h"
#include "worker/parallel/process_group.h"
#include "worker/train/initial_weights.h"

namespace dsv::train {

using FileDigests = std::map<std::string, data::FileDigest>;

// What every rank knows alike.
struct CheckpointCommon {
  v1::CheckpointState state;
  ModelShape shape;
  data::TensorMap attention;
};

std::string ShardFileName(int rank);

// Writes everything but the shards, whose digests it takes; the index goes last.
void WriteCheckpointCommon(const std::filesystem::path& folder, const CheckpointCommon& common,
                           FileDigests shards);

// A checkpoint whose files match their checksums.
class Checkpoint {
 public:
  // The ranks share out the checking, and all throw if any finds a fault.
  Checkpoint(const std::filesystem::path& folder, const parallel::ProcessGroup& ranks);

  const v1::CheckpointState& state() const { return state_; }
  const ModelShape& shape() const { return shape_; }
  data::TensorMap ReadAttention() const;

  // `slot` is one of Optimizer::State's names.
  bool HasSlot(const std::string& slot) const;
  // The slot for `--weights`: "ema", "trained", or empty for the first if there is one.
  std::string ChooseSlot(const std::string& weights) const;
  WeightSource Slot(const std::string& slot) const;
  // The same for all of `parameters`: a LoRA job stores only its adapters, so the rest are what
  // `job` starts from.
  WeightSource Weights(const std::string& slot, const v1::JobSpec& job,
                       const model::Parameters& parameters) const;

 private:
  std::filesystem::path folder_;
  v1::CheckpointState state_;
  ModelShape shape_;
  std::shared_ptr<const data::TensorFiles> shards_;
};

// The name of a parameter's `slot` in a shard.
std::string SlotName(const std::string& slot, const model::Parameter& parameter);

}  // namespace dsv::train
