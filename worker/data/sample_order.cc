#include "worker/data/sample_order.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "worker/io/errors.h"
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

SampleOrder::SampleOrder(const JobData& data, v1::TrainingSpec training, uint64_t seed)
    : data_(&data), training_(std::move(training)), seed_(seed) {
  for (size_t dataset = 0; dataset < data.datasets.size(); ++dataset) {
    passes_.push_back({.seed = dataset == 0 ? seed : RandomBits(seed, Purpose::kDataset, dataset)});
  }
}

// Each dataset in turn takes, evenly spaced, its share of the positions that the earlier ones left.
// Its count is then a closed form, and exact after every multiple of the weights' sum.
SampleOrder::Draw SampleOrder::DrawAt(int64_t position) const {
  __int128 remaining = 0;
  for (const Dataset& dataset : data_->datasets) remaining += dataset.weight;
  for (int dataset = 0;; ++dataset) {
    const __int128 weight = data_->datasets[dataset].weight;
    const __int128 phase = RandomBits(seed_, Purpose::kMixing, dataset) % remaining;
    const auto taken_before = [&](int64_t end) {
      return static_cast<int64_t>((end * weight + phase) / remaining);
    };
    const int64_t taken = taken_before(position);
    if (taken_before(position + 1) > taken) return {dataset, taken};
    position -= taken;
    remaining -= weight;
  }
}

Sample SampleOrder::SampleOf(int dataset, int64_t clip) const {
  const Dataset& source = data_->datasets[dataset];
  Sample sample{.clip = OrThrow(source.clips->At(clip)), .dataset = dataset};
  sample.clip.file = source.folder / sample.clip.file;
  return sample;
}

Sample SampleOrder::TrainingSample(Draw draw) {
  Pass& pass = passes_[draw.dataset];
  const int64_t clips = data_->datasets[draw.dataset].manifest.training_draws;
  if (const int64_t number = draw.number / clips; number != pass.number) {
    pass.number = number;
    pass.order.resize(clips);
    std::iota(pass.order.begin(), pass.order.end(), 0);
    // std::shuffle differs between standard libraries.
    for (int64_t i = 1; i < clips; ++i) {
      std::swap(pass.order[i],
                pass.order[RandomBits(pass.seed, Purpose::kOrder, number, i) % (i + 1)]);
    }
  }
  const int64_t clip = pass.order[draw.number % clips];
  Sample sample = SampleOf(draw.dataset, clip);
  const uint64_t first = RandomBits(pass.seed, Purpose::kCaptionChoice, clip) >> 1;
  sample.caption = static_cast<int64_t>((first + pass.number) % sample.clip.captions);
  // By the dataset's own count, so that the turns cannot fall in step with the levels.
  const double level =
      UnitInterval(RandomBits(pass.seed, Purpose::kTimestep) + draw.number * kGoldenRatio);
  sample.sigma = ShiftedSigma(level, training_.timestep_shift());
  return sample;
}

std::vector<Sample> SampleOrder::StepSamples(int64_t step) {
  std::vector<Sample> samples;
  for (int64_t index = 0; index < training_.batch_size(); ++index) {
    const int64_t position = (step - 1) * training_.batch_size() + index;
    Sample& sample = samples.emplace_back(TrainingSample(DrawAt(position)));
    sample.noise_bits = RandomBits(seed_, Purpose::kNoise, step, index);
    sample.empty_caption = UnitInterval(RandomBits(seed_, Purpose::kCaption, step, index)) <
                           training_.caption_dropout();
  }
  return samples;
}

std::vector<Sample> SampleOrder::ValidationSamples(int64_t max_clips) const {
  const int64_t held_out = data_->summary.validation_clips;
  const int64_t clips = std::min(max_clips, held_out);
  std::vector<Sample> samples;
  for (int64_t index = 0; index < clips; ++index) {
    int dataset = 0;
    int64_t place = index * held_out / clips;
    for (; place >= data_->datasets[dataset].manifest.validation_clips; ++dataset) {
      place -= data_->datasets[dataset].manifest.validation_clips;
    }
    Sample sample = SampleOf(dataset, data_->datasets[dataset].manifest.training_draws + place);
    for (int64_t band = 0; band < kValidationLevels; ++band) {
      const double level = (band + (index + 0.5) / clips) / kValidationLevels;
      sample.sigma = ShiftedSigma(level, training_.timestep_shift());
      // Without the job's seed, so that losses compare across seeds.
      sample.noise_bits = RandomBits(0, Purpose::kValidation, index, band);
      samples.push_back(sample);
    }
  }
  return samples;
}

std::vector<MicroBatch> SampleOrder::Share(std::vector<Sample> samples, DataGroup group) const {
  const auto shape = [](const Sample& sample) { return sample.clip.shape; };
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
