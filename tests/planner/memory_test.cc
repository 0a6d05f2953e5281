#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "common/job/job_spec.h"
#include "planner/sizing/job_fit.h"
#include "planner/sizing/memory_model.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr double kH100Bytes = 78 * kGiB;

JobSize Job(const std::string& preset, int64_t tokens, const std::vector<std::string>& keys) {
  v1::JobSpec spec;
  spec.mutable_model()->set_preset(preset);
  for (const std::string& key : keys) EXPECT_EQ(SetJobKey(key, "/", spec), absl::OkStatus());
  FillJobDefaults(spec);
  return {spec, NominalShape(ResolveModel(spec.model(), /*on_gpu=*/true).value()), tokens};
}

double Bytes(const JobSize& job) { return EstimateMemory(job, kH100Bytes).total_bytes(); }

std::string Refusal(const JobSize& job) {
  const absl::Status status = CheckJobFits(job, kH100Bytes);
  EXPECT_EQ(status.code(), absl::StatusCode::kFailedPrecondition);
  return std::string(status.message());
}

TEST(MemoryModelTest, AShortClipTakesWhatItsParametersDo) {
  const double parameters = 14288491584;
  EXPECT_NEAR(Bytes(Job("wan-14b", 1, {})) / parameters, 16, 0.2);
  EXPECT_NEAR(Bytes(Job("wan-14b", 1, {"training.ema_decay=0.99"})) / parameters, 20, 0.2);
  EXPECT_NEAR(Bytes(Job("wan-14b", 1, {"lora.rank=16"})) / parameters, 2, 0.2);
  EXPECT_NEAR(Bytes(Job("wan-14b", 1, {"parallel.ranks=4"})) / parameters, 4, 0.5);
}

TEST(MemoryModelTest, EachBlockKeepsTwoActivationsUnlessItKeepsThemAll) {
  const auto per_block = [](const std::string& recompute) {
    const auto bytes = [&](const std::string& blocks) {
      return Bytes(Job("wan-1.3b", 1 << 20,
                       {"attention=dense", "training.offload_blocks=0", recompute, blocks}));
    };
    return (bytes("model.blocks=31") - bytes("model.blocks=30")) / (2.0 * 1536 * (1 << 20));
  };
  EXPECT_NEAR(per_block("training.recompute=all"), 2, 0.25);
  EXPECT_NEAR(per_block("training.recompute=none"), 15 + 8960.0 / 1536, 0.25);
}

TEST(MemoryModelTest, AnEighthOfTheDeviceLeavesForTheHostOnceAnEighthIsKept) {
  const auto blocks_offloaded = [](int64_t tokens, const std::vector<std::string>& keys) {
    const double kept = Bytes(Job("wan-1.3b", tokens, {"training.offload_blocks=0"}));
    return (kept - Bytes(Job("wan-1.3b", tokens, keys))) / (2 * 2.0 * 1536 * tokens);
  };
  EXPECT_NEAR(blocks_offloaded(32768, {}), 0, 1e-6);
  EXPECT_NEAR(blocks_offloaded(65536, {}), 4, 1e-6);
  EXPECT_NEAR(blocks_offloaded(131072, {}), 13, 1e-6);
  EXPECT_NEAR(blocks_offloaded(131072, {"training.offload_blocks=20"}), 20, 1e-6);
}

TEST(MemoryModelTest, SelectionsStopGrowingAtASixteenthOfTheDevice) {
  const auto selections = [](int64_t tokens) {
    const std::string staying = "training.offload_blocks=0";
    return Bytes(Job("wan-1.3b", tokens, {staying})) -
           Bytes(Job("wan-1.3b", tokens, {staying, "attention=dense"}));
  };
  EXPECT_NEAR(selections(131072), 30 * 12 * 512 * 131072.0 / 8, 1);
  EXPECT_NEAR(selections(262144), kH100Bytes / 16, 1);
}

TEST(MemoryModelTest, AccumulationHoldsGradientsBesideActivations) {
  const JobSize once = Job("wan-1.3b", 131072, {});
  const double gradients = 4.0 * CountParameters(once.model);
  EXPECT_NEAR(Bytes(Job("wan-1.3b", 131072, {"training.batch_size=2"})) - Bytes(once),
              gradients * 29 / 30, 1e3);
}

TEST(MemoryPlanTest, ActivationsLeaveBeforeWeightsAndOnlyAsFarAsNeeded) {
  const JobSize job = Job("wan-14b", 32760, {"lora.rank=32"});
  EXPECT_GT(PlanMemory(job, 140 * kGiB).kept_blocks, 0);
  const MemoryPlan medium = PlanMemory(job, 48 * kGiB);
  EXPECT_GT(medium.offloaded_blocks, 20);
  EXPECT_EQ(medium.kept_blocks + medium.streamed_blocks, 0);

  const MemoryPlan small = PlanMemory(job, 22 * kGiB);
  EXPECT_EQ(small.offloaded_blocks, 40);
  EXPECT_NEAR(EstimateMemory(job, 22 * kGiB, small).total_bytes(), 18.3 * kGiB, 0.4 * kGiB);
  EXPECT_EQ(CheckJobFits(job, 22 * kGiB), absl::OkStatus());
  EXPECT_THAT(DescribeMemorySavings(job, 22 * kGiB, small), HasSubstr("fp8 would halve"));
}

TEST(MemoryPlanTest, WhatAutoKeepsFitsByTheModelThatAdmittedIt) {
  for (const int64_t tokens : {1024, 8192, 32760, 75600}) {
    for (const char* lora : {"lora.rank=0", "lora.rank=32"}) {
      const JobSize job = Job("wan-1.3b", tokens, {lora});
      const MemoryPlan plan = PlanMemory(job, kH100Bytes);
      EXPECT_GT(plan.kept_blocks, 0);
      EXPECT_LE(EstimateMemory(job, kH100Bytes, plan).total_bytes(), 0.85 * kH100Bytes);
    }
  }
}

TEST(MemoryModelTest, ReplicasMultiplyTheStateAndASplitDividesTheBlocksInUse) {
  const auto state = [](const std::string& key) {
    return EstimateMemory(Job("wan-14b", 75600, {"parallel.ranks=32", key}), kH100Bytes)
        .state_bytes;
  };
  const ModelShape model = Job("wan-14b", 1, {}).model;
  const double sharded = state("parallel.weight_shards=32");
  EXPECT_NEAR(state("parallel.weight_shards=8") - sharded, 12.0 * CountParameters(model) * 3 / 32,
              1);
  // Two blocks' bf16 weights, and two blocks' fp32 gradients.
  const double block = FamilyOf(model).Profile(model).block_parameters;
  EXPECT_NEAR(sharded - state("parallel.tensor_parallel=4"), 12 * block * 3 / 4, 1);
  EXPECT_NEAR(state("parallel.accumulate_blocks=5") - sharded, 5 * 4 * block, 1);
}

TEST(StepModelTest, Fp64DoublesTheTrafficOfWeightsAndGradients) {
  // The links are so slow that FSDP's transfers take up the whole step.
  const Cluster cluster = {.links = {1e3, 1e3, 0}, .memory_bytes = kH100Bytes};
  const auto seconds = [&](const std::string& precision) {
    const JobSize job =
        Job("wan-1.3b", 1024,
            {"parallel.ranks=2", "parallel.weight_shards=2", "training.precision=" + precision});
    const layout::BlockCost free_attention = {.rank_seconds = {0, 0}};
    return StepModel(job, cluster).Project({free_attention}).step_seconds;
  };
  EXPECT_NEAR(seconds("fp64") / seconds("fp32"), 2, 1e-9);
}

TEST(MemoryPlanTest, GradientsAccumulateAsFarAsMemoryAllows) {
  const auto accumulated = [](const std::string& preset, const std::string& key) {
    const JobSize job = Job(preset, 32760, {"parallel.ranks=8", "training.batch_size=4", key});
    const MemoryPlan plan = PlanMemory(job, kH100Bytes);
    EXPECT_LE(EstimateMemory(job, kH100Bytes, plan).total_bytes(), 0.85 * kH100Bytes);
    return plan.accumulated_blocks;
  };
  EXPECT_EQ(accumulated("wan-1.3b", "lora.rank=0"), 30);
  EXPECT_EQ(accumulated("wan-14b", "lora.rank=32"), 40);
  EXPECT_THAT(accumulated("wan-14b", "lora.rank=0"), AllOf(testing::Gt(0), testing::Lt(40)));
  EXPECT_EQ(accumulated("wan-1.3b", "training.batch_size=1"), 0);
  EXPECT_EQ(accumulated("wan-1.3b", "parallel.accumulate_blocks=3"), 3);
}

TEST(MemoryPlanTest, WeightsStayWithinTheFewestNodesThatHaveRoom) {
  const auto shards = [](const std::string& preset, std::vector<std::string> keys) {
    keys.insert(keys.begin(), "parallel.ranks=32");
    return ChooseWeightShards(Job(preset, 75600, keys), kH100Bytes, /*ranks_per_node=*/8);
  };
  EXPECT_EQ(shards("wan-1.3b", {}), 8);
  EXPECT_EQ(shards("wan-14b", {"lora.rank=32"}), 8);
  EXPECT_EQ(shards("wan-14b", {}), 16);
  EXPECT_EQ(shards("dsv-30b", {}), 32);
  EXPECT_EQ(shards("wan-1.3b", {"parallel.data_parallel=8", "training.batch_size=8"}), 4);
  EXPECT_EQ(shards("wan-1.3b", {"parallel.ranks=8"}), 8);
  EXPECT_EQ(shards("wan-1.3b", {"parallel.weight_shards=2"}), 2);
}

TEST(JobFitTest, NcclsBuffersCountAgainstTheCard) {
  EXPECT_EQ(NcclBytes(Job("wan-14b", 75600, {})), 0);
  EXPECT_EQ(NcclBytes(Job("wan-14b", 75600, {"parallel.ranks=8", "scheduling.device=cpu"})), 0);
  const JobSize job =
      Job("wan-14b", 75600, {"parallel.ranks=8", "training.offload_blocks=0", "attention=dense"});
  const double nccl = NcclBytes(job);
  EXPECT_GT(nccl, 3.3e9);
  EXPECT_THAT(std::string(CheckJobFits(job, Bytes(job) + nccl - 1e6).message()),
              HasSubstr("for NCCL"));
  EXPECT_EQ(CheckJobFits(job, Bytes(job) + nccl + 1e6), absl::OkStatus());
}

TEST(JobFitTest, OffersAnotherMesh) {
  EXPECT_THAT(Refusal(Job("wan-14b", 1024, {"parallel.ranks=8", "parallel.weight_shards=2"})),
              AllOf(HasSubstr("leaving out parallel.weight_shards"), Not(HasSubstr("ranks: 10"))));
  EXPECT_THAT(Refusal(Job("wan-14b", 1024, {"parallel.ranks=8", "parallel.accumulate_blocks=40"})),
              AllOf(HasSubstr("leaving out parallel.accumulate_blocks"),
                    HasSubstr("parallel.tensor_parallel: 2")));
}

TEST(JobFitTest, AHostMustHoldWhatAllItsRanksLeaveThere) {
  const JobSize job = Job("wan-1.3b", 1 << 20, {"parallel.ranks=8", "training.offload_blocks=0"});
  const double selections = 30.0 * 12 * 4096 * (1 << 20) / 8;
  const double spilled = selections - 8 * kH100Bytes / 16;
  EXPECT_NEAR(8 * EstimateMemory(job, kH100Bytes).host_bytes, spilled, 1);
  EXPECT_EQ(CheckHostFits(job, kH100Bytes, {}, /*ranks=*/4, 128 * kGiB), absl::OkStatus());
  EXPECT_THAT(std::string(CheckHostFits(job, kH100Bytes, {}, /*ranks=*/8, 128 * kGiB).message()),
              HasSubstr("needs 141.0 GiB of one host's memory, which has 128.0"));
}

TEST(JobFitTest, ThePresetsFitOnceSharded) {
  EXPECT_EQ(CheckJobFits(Job("wan-1.3b", 131072, {}), kH100Bytes), absl::OkStatus());
  EXPECT_EQ(CheckJobFits(Job("wan-14b", 75600, {"parallel.ranks=8"}), kH100Bytes),
            absl::OkStatus());
  EXPECT_EQ(CheckJobFits(Job("dsv-30b", 520000, {"parallel.ranks=128"}), kH100Bytes),
            absl::OkStatus());
  EXPECT_EQ(CheckJobFits(Job("dsv-30b", 520000, {}), /*memory_bytes=*/0), absl::OkStatus());
}

TEST(JobFitTest, OffersOnlyWhatWouldFit) {
  EXPECT_THAT(Refusal(Job("wan-14b", 1024, {})),
              AllOf(HasSubstr("would fit: parallel.ranks: 4"), Not(HasSubstr("at most"))));
  EXPECT_THAT(Refusal(Job("wan-1.3b", 131072, {"training.recompute=none"})),
              AllOf(HasSubstr("training.recompute: auto"), Not(HasSubstr("micro_batch_size"))));
  EXPECT_THAT(Refusal(Job("wan-1.3b", 131072,
                          {"training.batch_size=4", "training.micro_batch_size=4",
                           "training.offload_blocks=0"})),
              AllOf(HasSubstr("training.micro_batch_size: 1"),
                    HasSubstr("leaving out training.offload_blocks")));
  EXPECT_THAT(
      Refusal(Job("wan-14b", 32760,
                  {"lora.rank=32", "training.memory_limit_gib=30", "training.stream_blocks=0"})),
      AllOf(HasSubstr("leaving out training.stream_blocks"),
            HasSubstr("fp8, which changes results")));
  EXPECT_THAT(Refusal(Job("dsv-30b", 100000000, {})), HasSubstr("a smaller model"));
}

}  // namespace
}  // namespace dsv::planner
