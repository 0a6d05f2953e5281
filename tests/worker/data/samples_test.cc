#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "worker/data/patches.h"
#include "worker/data/sample_order.h"

namespace dsv::trainer {
namespace {

// Clips 0 to 7 in three shapes; clip 2 is held out.
Manifest MixedClips() {
  Manifest manifest;
  for (int64_t clip = 0; clip < 8; ++clip) {
    manifest.clips.push_back({.shape = {1 + clip % 3, 4, 4}, .validation = clip == 2});
  }
  return manifest;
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
  const Manifest manifest = MixedClips();
  SampleOrder order(manifest, Training(7, 1), 3);
  std::vector<int64_t> last;
  for (int64_t step = 1; step <= 4; ++step) {
    std::vector<int64_t> clips;
    for (const Sample& sample : order.StepSamples(step)) clips.push_back(sample.clip);
    EXPECT_THAT(clips, ::testing::UnorderedElementsAre(0, 1, 3, 4, 5, 6, 7));
    EXPECT_NE(clips, last);
    last = clips;
  }
}

TEST(SampleOrderTest, NoiseLevelsAreEvenAndCaptionsDropAtTheirRate) {
  const Manifest manifest = MixedClips();
  const std::vector<Sample> samples = SampleOrder(manifest, Training(2000, 1), 3).StepSamples(5);
  std::vector<int> tenths(10);
  for (const Sample& sample : samples) ++tenths.at(static_cast<size_t>(sample.sigma * 10));
  for (const int count : tenths) EXPECT_NEAR(count, 200, 4);
  EXPECT_NEAR(std::ranges::count_if(samples, &Sample::empty_caption), 500, 60);
}

TEST(SampleOrderTest, GroupsShareEverySampleOnceInEquallyManyRounds) {
  const Manifest manifest = MixedClips();
  for (int batch_size = 1; batch_size <= 11; ++batch_size) {
    for (int groups = 1; groups <= 5; ++groups) {
      SampleOrder order(manifest, Training(batch_size, 3), 1);
      const std::vector<Sample> samples = order.StepSamples(2);
      std::vector<Sample> shared;
      for (int group = 0; group < groups; ++group) {
        const std::vector<MicroBatch> share = order.Share(samples, {group, groups});
        EXPECT_EQ(share.size(), order.Share(samples, {0, groups}).size());
        for (const MicroBatch& batch : share) {
          EXPECT_LE(batch.size(), 3);
          for (const Sample& sample : batch) {
            EXPECT_EQ(manifest.clips[sample.clip].shape, manifest.clips[batch[0].clip].shape);
            shared.push_back(sample);
          }
        }
      }
      EXPECT_TRUE(std::ranges::is_permutation(shared, samples));
    }
  }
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
