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

// Generates sample videos during training, from the same noise each time. Rank 0 decodes them in
// another process while training continues. Every rank must make the same calls.
class TrainingSamples {
 public:
  using Announce = std::function<void(v1::Activity activity)>;

  // Encodes the prompts. `mesh` must outlive this object.
  TrainingSamples(const JobSetup& setup, const std::filesystem::path& attempt_folder,
                  const Mesh& mesh, Announce announce);

  // `spare_bytes` is the GPU memory that the decoder may use. With too little, it uses the CPU.
  void Generate(RankModel& model, int64_t step, double spare_bytes);
  // Decodes the samples up to `step` that were generated before a restart but never decoded.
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
