// A checkpoint's folder; docs/formats.md describes it. Faults throw JobError.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "attention/exchange/process_group.h"
#include "dsv/v1/checkpoint.pb.h"
#include "models/presets.h"
#include "worker/engine/weights/weight_source.h"
#include "worker/io/safetensors.h"
#include "worker/io/tensor_files.h"

namespace dsv::trainer {

using FileDigests = std::map<std::string, FileDigest>;

// What every rank knows alike.
struct CheckpointCommon {
  v1::CheckpointState state;
  ModelShape shape;
  TensorMap attention;
  TensorMap frozen_lora;  // Each expert's JobWeights::frozen_lora, named by OfExpert.
};

std::string ShardFileName(int rank);

// Writes everything but the shards, whose digests it takes; the index goes last.
void WriteCheckpointCommon(const std::filesystem::path& folder, const CheckpointCommon& common,
                           FileDigests shards);

// A checkpoint whose files match their checksums.
class Checkpoint {
 public:
  // The ranks share out the checking, and all throw if any finds a fault.
  Checkpoint(const std::filesystem::path& folder, const attention::ProcessGroup& ranks);

  const v1::CheckpointState& state() const { return state_; }
  const ModelShape& shape() const { return shape_; }
  // `expert` is an ExpertSpec's name throughout.
  v1::ExpertState StateOf(const std::string& expert) const;
  TensorMap ReadAttention(const std::string& expert) const;
  TensorMap ReadFrozenLora(const std::string& expert) const;

  // `slot` is one of Optimizer::State's names.
  bool HasSlot(const std::string& slot) const;
  // The slot for `--weights`: "ema", "trained", or empty for the first if there is one.
  std::string ChooseSlot(const std::string& weights) const;
  WeightSource Slot(const std::string& expert, const std::string& slot) const;

 private:
  std::filesystem::path folder_;
  v1::CheckpointState state_;
  ModelShape shape_;
  bool has_frozen_lora_ = false;
  std::shared_ptr<const TensorFiles> shards_;
};

// What a checkpoint calls an expert's slot, or a tensor of its attention's state.
std::string OfExpert(const std::string& expert, const std::string& name);

// The name of a parameter's `slot` in a shard.
std::string SlotName(const std::string& slot, const model::Parameter& parameter);

}  // namespace dsv::trainer
