#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "worker/data/balance.h"
#include "worker/data/patches.h"
#include "worker/data/sample_order.h"

namespace dsv::trainer {
namespace {

// Clips "0", "1"... in three shapes, with one to three captions; clip 2 is held out.
void AddDataset(JobData& data, int64_t clips, int64_t weight) {
  auto list = std::make_shared<ClipList>();
  for (int64_t clip = 0; clip < clips; ++clip) {
    list->Add({std::to_string(clip), {1 + clip % 3, 4, 4}, 1 + clip % 3}, 1, clip == 2);
  }
  data.datasets.push_back({.manifest = {.training_draws = clips - 1, .validation_clips = 1},
                           .clips = list,
                           .weight = weight});
  ++data.summary.validation_clips;
}

JobData MixedClips() {
  JobData data;
  AddDataset(data, 8, 1);
  return data;
}

v1::TrainingSpec Training(int batch_size, int micro_batch_size) {
  v1::TrainingSpec training;
  training.set_batch_size(batch_size);
  training.set_micro_batch_size(micro_batch_size);
  training.set_timestep_shift(1);
  training.set_caption_dropout(0.25);
  return training;
}

TEST(SampleOrderTest, EachEpochHasEveryTrainingClipInANewOrder) {
  const JobData data = MixedClips();
  SampleOrder order(data, Training(7, 1), 3);
  std::vector<int64_t> last;
  for (int64_t step = 1; step <= 4; ++step) {
    std::vector<int64_t> clips;
    for (const Sample& sample : order.StepSamples(step))
      clips.push_back(std::stoi(sample.clip.file));
    EXPECT_THAT(clips, ::testing::UnorderedElementsAre(0, 1, 3, 4, 5, 6, 7));
    EXPECT_NE(clips, last);
    last = clips;
  }
}

TEST(SampleOrderTest, NoiseLevelsAreEvenAndCaptionsDropAtTheirRate) {
  const JobData data = MixedClips();
  const std::vector<Sample> samples = SampleOrder(data, Training(2000, 1), 3).StepSamples(5);
  std::vector<int> tenths(10);
  for (const Sample& sample : samples) ++tenths.at(static_cast<size_t>(sample.sigma * 10));
  for (const int count : tenths) EXPECT_NEAR(count, 200, 4);
  EXPECT_NEAR(std::ranges::count_if(samples, &Sample::empty_caption), 500, 60);
}

TEST(SampleOrderTest, AnEpochHasEachClipAsOftenAsItsDatasetIsRepeated) {
  const int repeats[] = {1, 5, 2};
  JobData data;
  AddDataset(data, 8, 7 * 1);
  AddDataset(data, 4, 3 * 5);
  AddDataset(data, 6, 5 * 2);
  for (uint64_t seed = 0; seed < 5; ++seed) {
    for (int64_t epoch = 1; epoch <= 3; ++epoch) {
      std::map<std::pair<int, std::string>, int> counts;
      for (const Sample& sample : SampleOrder(data, Training(32, 1), seed).StepSamples(epoch)) {
        ++counts[{sample.dataset, sample.clip.file}];
      }
      EXPECT_EQ(counts.size(), 15);
      for (const auto& [clip, count] : counts) EXPECT_EQ(count, repeats[clip.first]);
    }
  }
  EXPECT_EQ(SampleOrder(data, Training(1, 1), 0).ValidationSamples(16).back().dataset, 2);
}

TEST(SampleOrderTest, EachDatasetGetsItsShareAndEveryNoiseLevel) {
  // Shares in the golden ratio would fall in step with levels that ignored the dataset.
  JobData data;
  AddDataset(data, 4, 618'033'989);
  AddDataset(data, 900, 381'966'011);
  std::vector<int> fifths(5);
  for (const Sample& sample : SampleOrder(data, Training(1000, 1), 3).StepSamples(1'000'000'000)) {
    fifths.at(static_cast<size_t>(sample.sigma * 5)) += sample.dataset;
  }
  for (const int count : fifths) EXPECT_NEAR(count, 382 / 5.0, 3);
}

TEST(SampleOrderTest, AClipGivesEachOfItsCaptionsInTurn) {
  const JobData data = MixedClips();
  std::set<std::pair<std::string, int64_t>> drawn;
  for (const Sample& sample : SampleOrder(data, Training(3 * 7, 1), 3).StepSamples(1)) {
    drawn.insert({sample.clip.file, sample.caption});
  }
  EXPECT_EQ(drawn.size(), 1 + 2 + 1 + 2 + 3 + 1 + 2);
}

TEST(SampleOrderTest, BucketsRegroupAWindowsSamplesBySizeFromTheStepAlone) {
  const JobData data = MixedClips();
  SampleOrder drawn(data, Training(2, 1), 3);
  v1::TrainingSpec training = Training(2, 1);
  training.set_bucket_steps(7);
  SampleOrder bucketed(data, training, 3);
  std::set<std::vector<int64_t>> orders_of_sizes;
  for (int64_t window = 0; window < 3; ++window) {
    std::vector<Sample> before, after;
    std::vector<int64_t> sizes;
    for (int64_t step = 7 * window + 1; step <= 7 * window + 7; ++step) {
      const std::vector<Sample> samples = bucketed.StepSamples(step);
      EXPECT_EQ(samples, SampleOrder(data, training, 3).StepSamples(step));
      // Two epochs have an even number of clips of each size.
      EXPECT_EQ(samples[0].clip.shape, samples[1].clip.shape);
      sizes.push_back(samples[0].clip.shape.frames);
      std::ranges::copy(samples, std::back_inserter(after));
      std::ranges::copy(drawn.StepSamples(step), std::back_inserter(before));
    }
    EXPECT_TRUE(std::ranges::is_permutation(before, after));
    orders_of_sizes.insert(sizes);
  }
  EXPECT_EQ(orders_of_sizes.size(), 3);
  EXPECT_TRUE(std::ranges::is_permutation(
      SampleOrder(data, training, 3, /*last_step=*/8).StepSamples(8), drawn.StepSamples(8)));
}

TEST(SampleOrderTest, ARunThatOftenChangesItsSettingsTakesEachDrawOnce) {
  const JobData data = MixedClips();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int run = 0; run < 300; ++run) {
    v1::TrainingSpec training = Training(2, 1);
    SampleOrder order(data, training, 3, /*last_step=*/0);
    std::vector<int64_t> positions;
    int64_t step = 0, last_step = 0;
    for (int jobs_left = 8; jobs_left >= 0; --jobs_left) {
      if (up_to(3) == 1) training.set_batch_size(up_to(4));
      if (up_to(3) == 1) training.set_bucket_steps(up_to(9));
      if (last_step == step || up_to(2) == 1) last_step = step + up_to(12);
      // The last job is long enough to use all that the others have left.
      if (jobs_left == 0) last_step = step + 100;
      const int64_t offset = std::ssize(positions) - step * training.batch_size();
      order = SampleOrder(data, training, 3, last_step, offset,
                          order.RestartFor(step, training, last_step));
      const int64_t stop = jobs_left == 0 ? last_step : std::min(last_step, step + up_to(5) - 1);
      while (step < stop) {
        for (const Sample& sample : order.StepSamples(++step)) positions.push_back(sample.position);
      }
    }
    std::vector<int64_t> expected(positions.size());
    std::iota(expected.begin(), expected.end(), 0);
    std::ranges::sort(positions);
    ASSERT_EQ(positions, expected) << "run " << run;
  }
}

TEST(SampleOrderTest, RaisingStepsBeforeTheLastWindowLeavesTheOrderAlone) {
  const JobData data = MixedClips();
  v1::TrainingSpec training = Training(2, 1);
  training.set_bucket_steps(7);
  EXPECT_EQ(SampleOrder(data, training, 3, /*last_step=*/10).RestartFor(4, training, 20).step, 0);
}

TEST(SampleOrderTest, OnlyBatchesOfClipsThatDifferMuchAreBucketed) {
  Manifest data = {.buckets = {{{21, 60, 104}}, {{21, 80, 80}}}, .training_draws = 100};
  EXPECT_EQ(UsualBucketSteps(data, 4), 1);
  data.buckets.push_back({{1, 80, 80}});
  EXPECT_EQ(UsualBucketSteps(data, 4), 16);
  EXPECT_EQ(UsualBucketSteps(data, 30), 3);
  EXPECT_EQ(UsualBucketSteps(data, 1), 1);
}

// A clip costs the square of its frames.
DataGroups Groups(int count, int own, bool share_weights, int micro_batch_size) {
  return {count, own, share_weights, micro_batch_size,
          [](const ClipShape& shape) { return shape.frames * shape.frames; }};
}

void ExpectEachSampleOnce(const std::vector<Sample>& samples, int groups, bool share_weights) {
  std::vector<Sample> shared;
  std::set<size_t> passes;
  for (int group = 0; group < groups; ++group) {
    const std::vector<MicroBatch> share =
        ShareSamples(Groups(groups, group, share_weights, 3), samples);
    passes.insert(share.size());
    EXPECT_TRUE(share_weights || std::ssize(samples) < groups || !share.back().empty());
    for (const MicroBatch& batch : share) {
      EXPECT_LE(batch.size(), 3);
      for (const Sample& sample : batch) {
        EXPECT_EQ(sample.clip.shape, batch[0].clip.shape);
        shared.push_back(sample);
      }
    }
  }
  EXPECT_TRUE(std::ranges::is_permutation(shared, samples));
  EXPECT_EQ(passes.size(), 1);
}

TEST(BalancerTest, GroupsShareEverySampleOnce) {
  const JobData data = MixedClips();
  for (int batch_size = 1; batch_size <= 11; ++batch_size) {
    const std::vector<Sample> samples =
        SampleOrder(data, Training(batch_size, 3), 1).StepSamples(2);
    for (int groups = 1; groups <= 5; ++groups) {
      ExpectEachSampleOnce(samples, groups, /*share_weights=*/false);
      ExpectEachSampleOnce(samples, groups, /*share_weights=*/true);
    }
  }
}

// Of the slower of two groups.
int64_t StepCost(const std::vector<int64_t>& frames, bool share_weights, int micro_batch_size) {
  std::vector<Sample> samples(frames.size());
  for (size_t i = 0; i < frames.size(); ++i) samples[i].clip.shape = {frames[i], 4, 4};
  std::array<std::vector<int64_t>, 2> passes;
  for (int group = 0; group < 2; ++group) {
    for (const MicroBatch& batch :
         ShareSamples(Groups(2, group, share_weights, micro_batch_size), samples)) {
      const int64_t length = batch.empty() ? 0 : batch[0].clip.shape.frames;
      passes[group].push_back(std::ssize(batch) * length * length);
    }
  }
  for (size_t i = 0; share_weights && i < passes[0].size(); ++i) {
    passes[0][i] = std::max(passes[0][i], passes[1][i]);
  }
  return std::max(std::reduce(passes[0].begin(), passes[0].end()),
                  std::reduce(passes[1].begin(), passes[1].end()));
}

TEST(BalancerTest, ShortClipsFillTheTimeOfALongOne) {
  EXPECT_EQ(StepCost({1, 1, 2, 1, 1}, /*share_weights=*/false, 1), 4);
  EXPECT_EQ(StepCost({1, 2, 1}, /*share_weights=*/true, 2), 4);
  // Neither group takes both long ones.
  EXPECT_EQ(StepCost({3, 1, 1, 3}, /*share_weights=*/false, 2), 9 + 1);
  EXPECT_EQ(StepCost({3, 1, 1, 3}, /*share_weights=*/true, 2), 9 + 1);
}

TEST(PatcherTest, AShareIsThoseTokensOfTheWholeClipFromAFractionOfItsCells) {
  Patcher patcher({.patch = {2, 2, 2}, .channels = 3});
  for (const ClipShape clip : {ClipShape{1, 9, 6}, ClipShape{64, 33, 32}}) {
    const at::Tensor video = at::randn({3, clip.frames, clip.height, clip.width});
    const at::Tensor whole = patcher.ToTokens(video);
    const int64_t tokens = whole.size(0);
    for (const sparsity::TokenRange range :
         {sparsity::TokenRange{0, tokens}, {tokens / 4, tokens / 2}, {5, 7}, {tokens, tokens}}) {
      const TokenShare& share = patcher.Share(clip, range);
      EXPECT_TRUE(patcher.ToTokens(share.cells.Of(video), share)
                      .equal(whole.slice(0, range.begin, range.end)));
    }
  }
  const ClipShape quarter = patcher.Share({64, 32, 32}, {2048, 4096}).cells.size();
  EXPECT_EQ(quarter.frames * quarter.height * quarter.width, 64 * 32 * 32 / 4);
}

TEST(PatcherTest, CropsLongSidesAndRepeatsShortOnes) {
  Patcher patcher({.patch = {2, 4, 2}, .channels = 3});
  const at::Tensor image = at::randn({3, 1, 13, 10});
  const at::Tensor tokens = patcher.ToTokens(image);
  EXPECT_EQ(tokens.sizes(), at::IntArrayRef({15, 48}));
  EXPECT_TRUE(patcher.ToVideo(tokens, patcher.Grid({1, 13, 10}))
                  .equal(image.slice(2, 0, 12).expand({3, 2, 12, 10})));
}

}  // namespace
}  // namespace dsv::trainer
