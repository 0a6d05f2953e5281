// Measures the links between ranks. A job with `test_links` does this instead of training.

#pragma once

#include <filesystem>

#include "dsv/v1/trainer.pb.h"
#include "worker/engine/mesh.h"
#include "worker/train/channel.h"

namespace dsv::trainer {

class LinkTest {
 public:
  // Construct this before NCCL is first used, since only NCCL's log says which network it chose.
  LinkTest();
  ~LinkTest();

  // Every rank must call this. Rank 0 reports the results.
  void Run(const v1::RankAssignment& assignment, const Mesh& mesh, Channel& channel) const;

 private:
  std::filesystem::path log_;
};

}  // namespace dsv::trainer
