#pragma once

#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "attention/exchange/process_group.h"
#include "dsv/v1/trainer.pb.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/engine/weights/flat_layout.h"

namespace dsv::trainer {

// CPU copies of this rank's shard of the weights and optimiser state, named as in Optimizer::State.
using SlotSlices = std::map<std::string, std::vector<Slice>>;

// Each rank writes its shard in the background while training goes on. The checkpoint's folder gets
// its final name only when it is complete. Every rank must call Start and Finish.
class CheckpointWriter {
 public:
  CheckpointWriter(std::filesystem::path folder, attention::ProcessGroup ranks);

  // Finish must have been called for the previous checkpoint.
  void Start(CheckpointCommon common, const SlotSlices& slots);

  bool started() const { return shard_.valid(); }
  // Whether Finish would wait for this rank's shard.
  bool writing() const;

  // Completes the checkpoint that Start began. If any rank failed to write, this removes the
  // partial checkpoint and throws JobError on every rank.
  v1::Checkpoint Finish();

 private:
  std::filesystem::path Path(const char* suffix) const;
  FileDigests GatherDigests(const FileDigest& own) const;

  std::filesystem::path folder_;
  attention::ProcessGroup ranks_;
  CheckpointCommon common_;
  std::future<FileDigest> shard_;
};

}  // namespace dsv::trainer
