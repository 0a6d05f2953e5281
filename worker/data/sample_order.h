// Which clip each sample of each step is, and how it is noised.

#pragma once

#include <cstdint>
#include <vector>

#include "common/manifest.h"
#include "dsv/v1/training_spec.pb.h"

namespace dsv::trainer {

struct Sample {
  int64_t clip = 0;  // In the manifest.
  double sigma = 0;  // The share of noise in the input.
  uint64_t noise_bits = 0;
  bool empty_caption = false;

  bool operator==(const Sample&) const = default;
};

// Samples of one shape, which pass through the model together. Empty if the group has nothing to
// do in this round, but must still take part in the others' exchange of weights.
using MicroBatch = std::vector<Sample>;

// One of the context-parallel groups that share out a step's samples.
struct DataGroup {
  int index = 0;
  int count = 1;
};

// Moves `level`, in [0, 1], towards noise if `shift` is above 1.
double ShiftedSigma(double level, double shift);

// Every training clip comes once in each epoch. Not thread-safe: give each thread a copy.
class SampleOrder {
 public:
  // `manifest` must outlive it.
  SampleOrder(const Manifest& manifest, v1::TrainingSpec training, uint64_t seed);

  std::vector<Sample> StepSamples(int64_t step);  // Steps count from 1.
  // The same at every call: up to `max_clips` held-out clips, each at several noise levels.
  std::vector<Sample> ValidationSamples(int64_t max_clips) const;

  // `group`'s share of `samples`. Every group gets the same number of micro-batches.
  std::vector<MicroBatch> Share(std::vector<Sample> samples, DataGroup group) const;

 private:
  int64_t ClipAt(int64_t position);

  const Manifest* manifest_;
  v1::TrainingSpec training_;
  uint64_t seed_;
  std::vector<int64_t> training_clips_;
  std::vector<int64_t> validation_clips_;
  int64_t shuffled_epoch_ = -1;
  std::vector<int64_t> shuffled_;
};

}  // namespace dsv::trainer
