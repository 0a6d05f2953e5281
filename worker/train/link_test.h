// What the ranks of a job with `test_links` do in place of training.

#pragma once

#include <filesystem>

#include "dsv/v1/trainer.pb.h"
#include "worker/engine/mesh.h"
#include "worker/train/channel.h"

namespace dsv::trainer {

class LinkTest {
 public:
  // Make it before NCCL is first used, since only its log says which network it chose.
  LinkTest();
  ~LinkTest();

  // Every rank calls it, and the first reports what all found.
  void Run(const v1::RankAssignment& assignment, const Mesh& mesh, Channel& channel) const;

 private:
  std::filesystem::path log_;
};

}  // namespace dsv::trainer
