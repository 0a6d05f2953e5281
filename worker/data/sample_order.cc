#include "worker/data/sample_order.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "models/timesteps.h"
#include "worker/io/errors.h"
#include "worker/io/random.h"

namespace dsv::trainer {
namespace {

constexpr int64_t kValidationLevels = 4;
// Multiples of the golden ratio cover [0, 1) evenly over any run of samples, which steadies the
// loss at the small batches of video training.
constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// Returns the last step of the sorting window that `step` is in.
int64_t WindowEnd(int64_t step, const v1::TrainingSpec& training, int64_t last_step) {
  const int64_t steps = std::max(training.bucket_steps(), 1);
  return std::max(step, std::min((step + steps - 1) / steps * steps, last_step));
}

}  // namespace

int UsualBucketSteps(const Manifest& data, int64_t batch_size) {
  constexpr int64_t kMostSteps = 16;
  // Sorting pays only above this size ratio. Clips that differ only in aspect ratio stay below it.
  constexpr double kMuchLarger = 1.25;
  const auto cells = [](const Bucket& bucket) { return bucket.shape.volume(); };
  const auto [least, most] = std::ranges::minmax(data.buckets, {}, cells);
  if (batch_size == 1 || cells(most) < kMuchLarger * cells(least)) return 1;
  // Sort at most one epoch at a time, or a step could be filled with copies of one clip.
  return static_cast<int>(std::clamp<int64_t>(data.training_draws / batch_size, 1, kMostSteps));
}

SampleOrder::SampleOrder(const JobData& data, v1::TrainingSpec training, uint64_t seed,
                         int64_t last_step, int64_t draw_offset, OrderRestart restart)
    : data_(&data),
      training_(std::move(training)),
      seed_(seed),
      last_step_(last_step),
      draw_offset_(draw_offset),
      restart_(std::move(restart)) {
  for (size_t dataset = 0; dataset < data.datasets.size(); ++dataset) {
    passes_.push_back({.seed = dataset == 0 ? seed : RandomBits(seed, Purpose::kDataset, dataset)});
  }
}

OrderRestart SampleOrder::RestartFor(int64_t step, const v1::TrainingSpec& training,
                                     int64_t last_step) {
  const int64_t end = WindowEnd(step, training_, last_step_);
  if (training.batch_size() == training_.batch_size() &&
      std::max(training.bucket_steps(), 1) == std::max(training_.bucket_steps(), 1) &&
      WindowEnd(step, training, last_step) == end) {
    return restart_;
  }
  OrderRestart restart{.step = step};
  for (int64_t later = step + 1; later <= end; ++later) {
    for (const Sample& sample : StepSamples(later)) restart.unused.push_back(sample.position);
  }
  // An earlier restart may have left more samples than the windows since then have drawn.
  const int64_t drawn = (end - restart_.step) * training_.batch_size();
  for (int64_t index = drawn; index < std::ssize(restart_.unused); ++index) {
    restart.unused.push_back(restart_.unused[index]);
  }
  std::ranges::sort(restart.unused);
  return restart;
}

// Each dataset in turn takes its share of the positions that earlier datasets left, evenly spaced.
// Its number of draws before any position can then be computed directly, without replaying the run.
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
    // Shuffle by hand, since std::shuffle differs between standard libraries.
    for (int64_t i = 1; i < clips; ++i) {
      std::swap(pass.order[i],
                pass.order[RandomBits(pass.seed, Purpose::kOrder, number, i) % (i + 1)]);
    }
  }
  const int64_t clip = pass.order[draw.number % clips];
  Sample sample = SampleOf(draw.dataset, clip);
  const uint64_t first = RandomBits(pass.seed, Purpose::kCaptionChoice, clip) >> 1;
  sample.caption = static_cast<int64_t>((first + pass.number) % sample.clip.captions);
  // The noise level follows the dataset's own draw count. With the job's count, the order of
  // datasets could correlate with the levels, and each dataset would see only some levels.
  const double level =
      UnitInterval(RandomBits(pass.seed, Purpose::kTimestep) + draw.number * kGoldenRatio);
  sample.sigma = Timesteps(training_).At(level);
  return sample;
}

std::vector<Sample> SampleOrder::DrawStep(int64_t step) {
  std::vector<Sample> samples;
  for (int64_t index = 0; index < training_.batch_size(); ++index) {
    const int64_t since_restart = (step - 1 - restart_.step) * training_.batch_size() + index;
    const int64_t position = since_restart < std::ssize(restart_.unused)
                                 ? restart_.unused[since_restart]
                                 : (step - 1) * training_.batch_size() + index + draw_offset_;
    Sample& sample = samples.emplace_back(TrainingSample(DrawAt(position)));
    sample.position = position;
    sample.noise_bits = RandomBits(seed_, Purpose::kNoise, step, index);
    sample.empty_caption = UnitInterval(RandomBits(seed_, Purpose::kCaption, step, index)) <
                           training_.caption_dropout();
  }
  return samples;
}

void SampleOrder::FillWindow(int64_t number) {
  const int64_t before = std::max(number * training_.bucket_steps(), restart_.step);
  const int64_t steps = WindowEnd(before + 1, training_, last_step_) - before;
  std::vector<Sample> samples;
  for (int64_t step = before + 1; step <= before + steps; ++step) {
    std::ranges::move(DrawStep(step), std::back_inserter(samples));
  }
  std::ranges::stable_sort(samples, {}, [](const Sample& sample) {
    return std::pair(sample.clip.shape.volume(), sample.clip.shape);
  });
  window_.clear();
  for (int64_t step = 0; step < steps; ++step) {
    const auto first = samples.begin() + step * training_.batch_size();
    window_.emplace_back(first, first + training_.batch_size());
    std::swap(window_[step],
              window_[RandomBits(seed_, Purpose::kBucketOrder, number, step) % (step + 1)]);
  }
  window_number_ = number;
}

std::vector<Sample> SampleOrder::StepSamples(int64_t step) {
  const int64_t steps = training_.bucket_steps();
  if (steps <= 1) return DrawStep(step);
  const int64_t number = (step - 1) / steps;
  if (number != window_number_) FillWindow(number);
  // A restart cuts off the start of its window.
  const int64_t before = std::max(number * steps, restart_.step);
  return window_.at(step - 1 - before);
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
      sample.sigma = Timesteps(training_).At(level);
      // This leaves out the job's seed, so that losses can be compared across seeds.
      sample.noise_bits = RandomBits(0, Purpose::kValidation, index, band);
      samples.push_back(sample);
    }
  }
  return samples;
}

}  // namespace dsv::trainer
