#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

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

TEST(SampleOrderTest, GroupsShareEverySampleOnceInEquallyManyRounds) {
  const JobData data = MixedClips();
  for (int batch_size = 1; batch_size <= 11; ++batch_size) {
    for (int groups = 1; groups <= 5; ++groups) {
      SampleOrder order(data, Training(batch_size, 3), 1);
      const std::vector<Sample> samples = order.StepSamples(2);
      std::vector<Sample> shared;
      for (int group = 0; group < groups; ++group) {
        const std::vector<MicroBatch> share = order.Share(samples, {group, groups});
        EXPECT_EQ(share.size(), order.Share(samples, {0, groups}).size());
        for (const MicroBatch& batch : share) {
          EXPECT_LE(batch.size(), 3);
          for (const Sample& sample : batch) {
            EXPECT_EQ(sample.clip.shape, batch[0].clip.shape);
            shared.push_back(sample);
          }
        }
      }
      EXPECT_TRUE(std::ranges::is_permutation(shared, samples));
    }
  }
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
