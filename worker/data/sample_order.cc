#include "worker/data/sample_order.h"

#include <algorithm>
#include <utility>

#include "worker/io/random.h"

namespace dsv::trainer {
namespace {

constexpr int64_t kValidationLevels = 4;
// Multiples of the golden ratio cover [0, 1) evenly over any run of samples, which steadies the
// loss at the small batches of video training.
constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

}  // namespace

double ShiftedSigma(double level, double shift) {
  return shift * level / (1 + (shift - 1) * level);
}

SampleOrder::SampleOrder(const Manifest& manifest, v1::TrainingSpec training, uint64_t seed)
    : manifest_(&manifest), training_(std::move(training)), seed_(seed) {
  for (int64_t clip = 0; clip < std::ssize(manifest.clips); ++clip) {
    (manifest.clips[clip].validation ? validation_clips_ : training_clips_).push_back(clip);
  }
}

int64_t SampleOrder::ClipAt(int64_t position) {
  const int64_t clips = std::ssize(training_clips_);
  if (const int64_t epoch = position / clips; epoch != shuffled_epoch_) {
    // std::shuffle differs between standard libraries.
    shuffled_ = training_clips_;
    for (int64_t i = 1; i < clips; ++i) {
      std::swap(shuffled_[i], shuffled_[RandomBits(seed_, Purpose::kOrder, epoch, i) % (i + 1)]);
    }
    shuffled_epoch_ = epoch;
  }
  return shuffled_[position % clips];
}

std::vector<Sample> SampleOrder::StepSamples(int64_t step) {
  std::vector<Sample> samples;
  for (int64_t index = 0; index < training_.batch_size(); ++index) {
    const int64_t position = (step - 1) * training_.batch_size() + index;
    const double level =
        UnitInterval(RandomBits(seed_, Purpose::kTimestep) + position * kGoldenRatio);
    const double caption = UnitInterval(RandomBits(seed_, Purpose::kCaption, step, index));
    samples.push_back({.clip = ClipAt(position),
                       .sigma = ShiftedSigma(level, training_.timestep_shift()),
                       .noise_bits = RandomBits(seed_, Purpose::kNoise, step, index),
                       .empty_caption = caption < training_.caption_dropout()});
  }
  return samples;
}

std::vector<Sample> SampleOrder::ValidationSamples(int64_t max_clips) const {
  const int64_t held_out = std::ssize(validation_clips_);
  const int64_t clips = std::min(max_clips, held_out);
  std::vector<Sample> samples;
  for (int64_t index = 0; index < clips; ++index) {
    for (int64_t band = 0; band < kValidationLevels; ++band) {
      const double level = (band + (index + 0.5) / clips) / kValidationLevels;
      // Without the job's seed, so that losses compare across seeds.
      samples.push_back({.clip = validation_clips_[index * held_out / clips],
                         .sigma = ShiftedSigma(level, training_.timestep_shift()),
                         .noise_bits = RandomBits(0, Purpose::kValidation, index, band)});
    }
  }
  return samples;
}

std::vector<MicroBatch> SampleOrder::Share(std::vector<Sample> samples, DataGroup group) const {
  const auto shape = [&](const Sample& sample) { return manifest_->clips[sample.clip].shape; };
  std::ranges::stable_sort(samples, {}, shape);
  // Smaller micro-batches are better than idle groups.
  const int64_t most = std::min<int64_t>(training_.micro_batch_size(),
                                         (std::ssize(samples) + group.count - 1) / group.count);
  std::vector<MicroBatch> all;
  for (const Sample& sample : samples) {
    if (all.empty() || std::ssize(all.back()) == most || shape(all.back()[0]) != shape(sample)) {
      all.emplace_back();
    }
    all.back().push_back(sample);
  }
  all.resize((all.size() + group.count - 1) / group.count * group.count);

  std::vector<MicroBatch> share;
  for (size_t i = group.index; i < all.size(); i += group.count) share.push_back(all[i]);
  return share;
}

}  // namespace dsv::trainer
