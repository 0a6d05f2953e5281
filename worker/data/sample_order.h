// Decides which clips each training step uses, with which captions, timesteps and noise.

#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "common/data/clip_list.h"
#include "common/data/job_data.h"
#include "dsv/v1/training_spec.pb.h"

namespace dsv::trainer {

struct Sample {
  StoredClip clip;  // Its path is absolute.
  int dataset = 0;
  int64_t position = 0;  // The sample's place in the run's draws, before they are sorted by size.
  int64_t caption = 0;   // The index among the clip's captions.
  double sigma = 0;      // The share of noise in the input.
  uint64_t noise_bits = 0;
  bool empty_caption = false;
  int expert = 0;  // The index of the expert that trains on the sample. FlowMatching sets it.

  bool operator==(const Sample&) const = default;
};

// Samples of one shape, which pass through the model together. It is empty if this data-parallel
// group has no work in a pass, but must still take part in FSDP's collectives.
using MicroBatch = std::vector<Sample>;

// Returns the default of `training.bucket_steps`: the number of consecutive steps whose samples are
// sorted by size, so that a step's clips cost about the same. It never depends on the number of
// ranks.
int UsualBucketSteps(const Manifest& data, int64_t batch_size);

// Sorting by size moves samples between the steps of a window. If a run is resumed inside a window
// with settings that change that window, a new window starts there, with the unused samples first.
struct OrderRestart {
  int64_t step = 0;             // The last step under the earlier settings.
  std::vector<int64_t> unused;  // The positions that were drawn by then but not trained on.
};

// Datasets take turns in proportion to their weights. Each goes through its own clips in shuffled
// epochs, and a clip with several captions uses the next one in each epoch. This class is not
// thread-safe, so give each thread a copy.
class SampleOrder {
 public:
  // `data` must outlive this object. Sorting by size moves no sample to or from a step after
  // `last_step`. `draw_offset` and `restart` come from the checkpoint, and keep the run's place in
  // the data when its settings change.
  SampleOrder(const JobData& data, v1::TrainingSpec training, uint64_t seed,
              int64_t last_step = std::numeric_limits<int64_t>::max(), int64_t draw_offset = 0,
              OrderRestart restart = {});

  // Returns the `restart` of a job that resumes this order after `step`, with the given settings.
  OrderRestart RestartFor(int64_t step, const v1::TrainingSpec& training, int64_t last_step);
  const OrderRestart& restart() const { return restart_; }

  // Steps count from 1. Both throw JobError if a dataset's index cannot be read.
  std::vector<Sample> StepSamples(int64_t step);
  // Returns up to `max_clips` held-out clips, each at several noise levels. The result never
  // varies.
  std::vector<Sample> ValidationSamples(int64_t max_clips) const;

 private:
  struct Draw {
    int dataset = 0;
    int64_t number = 0;  // The number of earlier draws from that dataset.
  };

  // One dataset's current epoch.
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
  OrderRestart restart_;
  std::vector<Pass> passes_;
  // The cached window: the samples of `training.bucket_steps` consecutive steps.
  int64_t window_number_ = -1;
  std::vector<std::vector<Sample>> window_;
};

}  // namespace dsv::trainer
