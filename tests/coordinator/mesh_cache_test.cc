#include "coordinator/scheduling/mesh_cache.h"

#include <gtest/gtest.h>

#include "common/job/job_spec.h"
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
            planner::CompareMeshes(job, planner::UsualCluster(job, 4, 80e9)).front();
        const planner::MeshOption actual = BestMesh(job, 4, 80e9);
        EXPECT_EQ(actual.parallel.DebugString(), expected.parallel.DebugString());
        EXPECT_EQ(actual.step_seconds, expected.step_seconds);
        EXPECT_EQ(actual.memory_bytes, expected.memory_bytes);
      }
    }
  }
}

}  // namespace
}  // namespace dsv::coordinator
