#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "worker/sample/codecs.h"
#include "worker/sample/sampler.h"
#include "worker/train/channel.h"
#include "worker/train/job_setup.h"

namespace dsv::trainer {

// The videos that a job generates as it trains: the size of its first clip, from the same noise
// each time. Every rank makes the same calls.
class TrainingSamples {
 public:
  // Encodes the prompts. `ranks` and `channel` must outlive it.
  TrainingSamples(const JobSetup& setup, const std::filesystem::path& attempt_folder,
                  const Ranks& ranks, Channel& channel);

  // Rank 0 decodes them while training waits, since a VAE needs the activations' memory. A failure
  // there is only a warning.
  void Generate(RankModel& model, int64_t step);

 private:
  void Publish(const at::Tensor& video, int64_t step, size_t index) const;

  std::filesystem::path folder_;
  const Ranks& ranks_;
  Channel& channel_;
  v1::DataSummary data_;
  Codecs codecs_;
  SamplerOptions options_;
  std::vector<std::string> texts_;
  std::vector<Prompt> prompts_;
};

}  // namespace dsv::trainer
