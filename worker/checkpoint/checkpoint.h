// Reads and writes a checkpoint's folder, which docs/formats.md describes. Errors throw JobError.

#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "attention/exchange/process_group.h"
#include "dsv/v1/checkpoint.pb.h"
#include "models/presets.h"
#include "worker/data/sample_order.h"
#include "worker/engine/weights/weight_source.h"
#include "worker/io/safetensors.h"
#include "worker/io/tensor_files.h"

namespace dsv::trainer {

using FileDigests = std::map<std::string, FileDigest>;

// The part of a checkpoint that is the same on every rank. The rest is in one shard file for each
// rank.
struct CheckpointCommon {
  v1::CheckpointState state;
  ModelShape shape;
  TensorMap attention;
  TensorMap frozen_lora;  // Each expert's JobWeights::frozen_lora, named by OfExpert.
  OrderRestart order_restart;
};

std::string ShardFileName(int rank);

// Writes everything but the shard files, whose checksums are in `shards`. It writes the index last,
// so a folder with an index is complete.
void WriteCheckpointCommon(const std::filesystem::path& folder, const CheckpointCommon& common,
                           FileDigests shards);

// A checkpoint whose files match their checksums.
class Checkpoint {
 public:
  // Each rank verifies some of the files. Every rank throws if any file is damaged.
  Checkpoint(const std::filesystem::path& folder, const attention::ProcessGroup& ranks);

  const v1::CheckpointState& state() const { return state_; }
  const ModelShape& shape() const { return shape_; }
  const OrderRestart& order_restart() const { return order_restart_; }
  // Throughout this class, `expert` is "high" or "low", or is empty if the model has one
  // transformer.
  v1::ExpertState StateOf(const std::string& expert) const;
  TensorMap ReadAttention(const std::string& expert) const;
  TensorMap ReadFrozenLora(const std::string& expert) const;

  // A slot is one kind of value that is stored for every parameter: "weight", "moment1", "moment2"
  // or "ema".
  bool HasSlot(const std::string& slot) const;
  // Returns the slot for the flag `--weights`, which is "ema" or "trained". An empty flag selects
  // the EMA if the checkpoint has one.
  std::string ChooseSlot(const std::string& weights) const;
  WeightSource Slot(const std::string& expert, const std::string& slot) const;

 private:
  std::filesystem::path folder_;
  v1::CheckpointState state_;
  ModelShape shape_;
  OrderRestart order_restart_;
  bool has_frozen_lora_ = false;
  std::shared_ptr<const TensorFiles> shards_;
};

// Prefixes the name of a slot or a tensor with its expert's name, as a checkpoint stores it.
std::string OfExpert(const std::string& expert, const std::string& name);

// Returns the name under which a shard file stores a parameter's `slot`.
std::string SlotName(const std::string& slot, const model::Parameter& parameter);

}  // namespace dsv::trainer
