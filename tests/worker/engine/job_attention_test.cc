#include "worker/engine/job_attention.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "attention/sparsity/controller.h"
#include "common/job/job_spec.h"
#include "planner/live/layout_protos.h"

namespace dsv::trainer {
namespace {

JobAttention MakeAttention(const v1::SparsitySpec& spec) {
  return {{.blocks = 2,
           .heads = 3,
           .head_dim = 16,
           .sparsity = SettingsOf(spec),
           .steps = 100,
           .max_tokens = 4096},
          v1::LAYOUT_POLICY_PLANNED,
          v1::Calibration(),
          {},
          {}};
}

TEST(JobAttention, TakesTheJobsKeysExactly) {
  v1::SparsitySpec spec;
  spec.set_density(1.0 / 3);
  spec.set_selector(v1::SELECTOR_FULL_RANK);
  spec.set_tail(false);
  spec.set_max_dense_steps(12345678);
  const JobAttention attention = MakeAttention(spec);
  const sparsity::Options& options = attention.controller()->options();
  EXPECT_EQ(options.density, 1.0 / 3);
  EXPECT_EQ(options.selector, sparsity::Selector::kFullRank);
  EXPECT_FALSE(options.tail);
  EXPECT_EQ(options.max_dense_steps, 12345678);
}

TEST(JobAttention, TheJobFilesDefaultsAreTheLibrarys) {
  v1::JobSpec job;
  FillJobDefaults(job);
  EXPECT_TRUE(MakeAttention(job.sparsity()).controller()->options() ==
              MakeAttention({}).controller()->options());
}

TEST(JobAttention, RefusesStaleAndInvalidLayouts) {
  JobAttention attention = MakeAttention({});
  const auto set = [&](int64_t version, int ranks) {
    v1::Layout message = planner::InitialLayout(v1::LAYOUT_POLICY_ALL_GATHER, {2, 3, ranks});
    message.set_version(version);
    return attention.SetLayout(message).ToString();
  };
  EXPECT_EQ(set(4, 1), "OK");
  EXPECT_THAT(set(4, 1), testing::HasSubstr("stale"));
  EXPECT_THAT(set(5, 2), testing::HasSubstr("is for 2 ranks"));
  EXPECT_EQ(attention.layout_version(), 4);
}

}  // namespace
}  // namespace dsv::trainer
