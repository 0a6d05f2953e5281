#pragma once

#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "dsv/v1/trainer.pb.h"
#include "worker/parallel/process_group.h"
#include "worker/train/checkpoint.h"
#include "worker/train/sharded_weights.h"

namespace dsv::train {

// A rank's part of the training state, by slot.
using SlotSlices = std::map<std::string, std::vector<Slice>>;

// Each rank writes its shard in the background while training goes on. The checkpoint takes its
// name only when it is whole. Every rank calls Start and Finish alike.
class CheckpointWriter {
 public:
  CheckpointWriter(std::filesystem::path folder, parallel::ProcessGroup ranks);

  // Returns once the state is copied to the host. The last checkpoint must be finished.
  void Start(CheckpointCommon common, const SlotSlices& slots);

  bool started() const { return shard_.valid(); }
  // Whether Finish would wait for this rank's shard.
  bool writing() const;

  // Completes the checkpoint that was started. If a rank could not write, it removes what
  // there is and throws JobError on every rank.
  v1::Checkpoint Finish();

 private:
  std::filesystem::path Path(const char* suffix) const;
  FileDigests GatherDigests(const data::FileDigest& own) const;

  std::filesystem::path folder_;
  parallel::ProcessGroup ranks_;
  CheckpointCommon common_;
  std::future<data::FileDigest> shard_;
};

}  // namespace dsv::train
