// Which clip each sample of each step is, and how it is noised.

#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "common/data/clip_list.h"
#include "common/data/job_data.h"
#include "dsv/v1/training_spec.pb.h"

namespace dsv::trainer {

struct Sample {
  StoredClip clip;  // With an absolute path.
  int dataset = 0;
  int64_t caption = 0;  // The index among the clip's captions.
  double sigma = 0;     // The share of noise in the input.
  uint64_t noise_bits = 0;
  bool empty_caption = false;
  int expert = 0;  // The objective's choice among the models that learn.

  bool operator==(const Sample&) const = default;
};

// Samples of one shape, which pass through the model together. Empty if the group has nothing to
// do in this round, but must still take part in the others' exchange of weights.
using MicroBatch = std::vector<Sample>;

// The `training.bucket_steps` of a new run that leaves it open. It never depends on the ranks.
int UsualBucketSteps(const Manifest& data, int64_t batch_size);

// Datasets take turns in proportion to their weights. Each goes through its own clips in shuffled
// passes, and a clip gives its next caption in each. Not thread-safe: give each thread a copy.
class SampleOrder {
 public:
  // `data` must outlive it. No sample is moved to a step past `last_step`, or taken from one.
  // `draw_offset` is CheckpointState's: it keeps the run's place when the batch size changes.
  SampleOrder(const JobData& data, v1::TrainingSpec training, uint64_t seed,
              int64_t last_step = std::numeric_limits<int64_t>::max(), int64_t draw_offset = 0);

  // Steps count from 1. Both throw JobError if a dataset's index cannot be read.
  std::vector<Sample> StepSamples(int64_t step);
  // The same at every call: up to `max_clips` held-out clips, each at several noise levels.
  std::vector<Sample> ValidationSamples(int64_t max_clips) const;

 private:
  struct Draw {
    int dataset = 0;
    int64_t number = 0;  // The number of earlier draws from that dataset.
  };

  // One dataset's place in its passes.
  struct Pass {
    uint64_t seed = 0;
    int64_t number = -1;
    std::vector<uint32_t> order;
  };

  std::vector<Sample> DrawStep(int64_t step);
  void FillWindow(int64_t number);
  Draw DrawAt(int64_t position) const;
  Sample TrainingSample(Draw draw);
  Sample SampleOf(int dataset, int64_t clip) const;

  const JobData* data_;
  v1::TrainingSpec training_;
  uint64_t seed_;
  int64_t last_step_;
  int64_t draw_offset_;
  std::vector<Pass> passes_;
  // The samples of `training.bucket_steps` steps, by step.
  int64_t window_number_ = -1;
  std::vector<std::vector<Sample>> window_;
};

}  // namespace dsv::trainer
