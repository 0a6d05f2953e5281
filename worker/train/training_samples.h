#pragma once

#include <cstdint>
#include <filesystem>
#include <future>
#include <string>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "worker/train/channel.h"
#include "worker/train/job_setup.h"
#include "worker/train/sampler.h"

namespace dsv::train {

// The videos that a job generates as it trains: the size of its first clip, from the same noise
// each time. Every rank makes the same calls.
class TrainingSamples {
 public:
  // Encodes the prompts. `ranks` and `channel` must outlive it.
  TrainingSamples(const JobSetup& setup, const std::filesystem::path& attempt_folder,
                  const Ranks& ranks, Channel& channel);

  // Rank 0 decodes and reports them in the background. A failure there is only a warning.
  void Generate(RankModel& model, int64_t step);
  void Finish();

 private:
  void Publish(const std::vector<at::Tensor>& videos, int64_t step) const;

  std::filesystem::path folder_;
  const Ranks& ranks_;
  Channel& channel_;
  v1::DataSummary data_;
  SamplerOptions options_;
  std::vector<std::string> texts_;
  std::vector<Prompt> prompts_;
  std::future<void> publishing_;  // Last, since its destructor waits for the thread.
};

}  // namespace dsv::train
