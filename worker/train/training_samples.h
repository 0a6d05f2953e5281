#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/system/subprocess.h"
#include "dsv/v1/trainer.pb.h"
#include "worker/sample/codecs.h"
#include "worker/sample/sampler.h"
#include "worker/train/job_setup.h"

namespace dsv::trainer {

// The videos that a job generates as it trains: each round starts from the same
// noise. Rank 0 decodes them in another process while training goes on. Every rank makes the
// same calls.
class TrainingSamples {
 public:
  using Announce = std::function<void(v1::Activity activity)>;

  // Encodes the prompts. `mesh` must outlive it.
  TrainingSamples(const JobSetup& setup, const std::filesystem::path& attempt_folder,
                  const Mesh& mesh, Announce announce);

  // `spare_bytes` is what the decoder may take of the GPU; with too little it uses the CPU.
  void Generate(RankModel& model, int64_t step, double spare_bytes);
  // Decodes the samples up to `step` that earlier attempts generated but were stopped from
  // decoding.
  void TakeOverUndecoded(int64_t step, double spare_bytes);

  // Returns at once, with an event for each video that has been decoded since the last call, and a
  // warning for each that could not be.
  std::vector<v1::TrainerEvent> Collect();
  bool decoding() const { return !waiting_.empty() || !running_.empty(); }

 private:
  void StartDecoder();

  std::filesystem::path folder_;
  const Mesh& mesh_;
  Announce announce_;
  v1::DataSummary data_;
  Codecs codecs_;
  SamplerOptions options_;
  std::vector<std::string> texts_;
  std::vector<Prompt> prompts_;

  double spare_bytes_ = 0;
  std::vector<v1::Sample> waiting_;
  std::vector<v1::Sample> running_;
  std::unique_ptr<Subprocess> decoder_;
  absl::Time deadline_;
  std::vector<v1::TrainerEvent> events_;
};

}  // namespace dsv::trainer
