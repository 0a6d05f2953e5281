#include "coordinator/scheduling/mesh_cache.h"

#include <gtest/gtest.h>

#include "common/job/job_spec.h"
#include "coordinator/scheduling/attempt_plan.h"
#include "coordinator/store/job_record.h"
#include "models/presets.h"

namespace dsv::coordinator {
namespace {

TEST(MeshCacheTest, EveryAnswerIsThePlannersOwn) {
  for (int round = 0; round < 2; ++round) {
    for (const int ranks : {4, 8}) {
      for (const int64_t tokens : {8192, 32768}) {
        v1::JobSpec spec = *ParseJobYaml(
            "{data: /clips, model.preset: wan-14b, scheduling.device: gpu, training.batch_size: 2}",
            "/");
        spec.set_name(std::to_string(round));
        spec.mutable_parallel()->set_ranks(ranks);
        planner::JobSize job{.spec = *CompleteJobSpec(spec), .tokens = tokens};
        *job.spec.mutable_model() = *ResolveModel(job.spec.model(), true);
        job.model = NominalShape(job.spec.model());
        const planner::MeshOption expected =
            planner::CompareMeshes(job, planner::DefaultCluster(job, 4, 80e9)).front();
        const planner::MeshOption actual = BestMesh(job, 4, 80e9);
        EXPECT_EQ(actual.parallel.DebugString(), expected.parallel.DebugString());
        EXPECT_EQ(actual.step_seconds, expected.step_seconds);
        EXPECT_EQ(actual.memory_bytes, expected.memory_bytes);
      }
    }
  }
}

TEST(AttemptPlanTest, EverySizeOfAnElasticJobGetsAValidMeshOfItsOwn) {
  JobRecord record;
  v1::Job& job = *record.mutable_job();
  *job.mutable_spec() = *CompleteJobSpec(*ParseJobYaml(
      "{data: /clips, model.preset: wan-1.3b, scheduling.device: gpu, scheduling.min_ranks: 2, "
      "parallel.ranks: 8, training.batch_size: 840}",
      "/"));
  *record.mutable_gpu_model() = *ResolveModel(job.spec().model(), true);
  const ModelShape shape = NominalShape(record.gpu_model());
  record.set_model_config(FamilyOf(shape).ToConfig(shape));
  record.set_max_tokens(8192);
  record.set_text_tokens(512);
  AttemptRecord attempt;
  for (int ranks = 1; ranks <= 8; ++ranks) {
    RankRecord& rank = *attempt.add_ranks();
    rank.set_host_name(std::to_string(ranks));
    rank.set_memory_bytes(80'000'000'000);
    if (ranks < 2) continue;
    *job.mutable_plan() = PlanAttempt(record, attempt);
    // Each rank is on a node of its own, so splitting a clip could only cost time.
    EXPECT_EQ(job.plan().data_parallel(), ranks);
    EXPECT_EQ(CheckJobSpec(AttemptSpec(record)), absl::OkStatus());
  }
}

}  // namespace
}  // namespace dsv::coordinator
