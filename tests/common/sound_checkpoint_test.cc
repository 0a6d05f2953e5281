#include "common/run/sound_checkpoint.h"

#include <gmock/gmock.h>

#include <fstream>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/job/recipe.h"
#include "common/run/run_layout.h"
#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

// Writes a run that has a checkpoint at every even step, and no validation loss.
void WriteRun(const fs::path& run, const std::vector<double>& losses) {
  std::ofstream metrics(run / kMetricsFileName);
  for (size_t step = 1; step <= losses.size(); ++step) {
    metrics << absl::StrFormat("{\"step\": %d, \"loss\": %g}\n", step, losses[step - 1]);
    if (step % 2 != 0) continue;
    const fs::path checkpoint = run / absl::StrFormat("attempts/1/checkpoints/step-%08d", step);
    fs::create_directories(checkpoint);
    std::ofstream(checkpoint / "state.json") << "{}";
  }
}

int64_t StepMeantBy(const fs::path& path) {
  return StepOfCheckpoint(ResolveSoundCheckpoint(path).value().path).value();
}

TEST(SoundCheckpoint, ADivergedRunMeansItsNewestSoundCheckpoint) {
  const ScratchFolder run;
  WriteRun(run.path(), {1, 1, 1, 1, 1, 1, 1e4, 1e4});
  // Step 7's loss was computed with the weights of step 6.
  EXPECT_EQ(StepMeantBy(run.path()), 4);
  EXPECT_EQ(StepMeantBy(run.path() / kCheckpointLinkName), 8);
  EXPECT_EQ(StepMeantBy(run.path() / "attempts/1/checkpoints/step-00000006"), 6);

  const ScratchFolder model;
  std::ofstream(model.path() / "config.json") << R"({"_class_name": "WanTransformer3DModel"})";
  v1::JobSpec job;
  job.set_recipe("distill");
  job.mutable_model()->set_pretrained(model.path());
  job.mutable_distill()->set_student(run.path());
  ASSERT_EQ(FillRecipeDefaults(job), absl::OkStatus());
  EXPECT_EQ(StepOfCheckpoint(job.distill().student()), 4);
}

TEST(SoundCheckpoint, OneHighLossAtTheEndIsNoDivergence) {
  const ScratchFolder run;
  WriteRun(run.path(), {1, 1, 1, 20});
  EXPECT_EQ(StepMeantBy(run.path()), 4);
}

TEST(SoundCheckpoint, AStoppedRunKeepsItsNewestCheckpointUnlessItsLossStayedHigh) {
  const auto step_meant = [](const std::vector<double>& losses) {
    const ScratchFolder run;
    WriteRun(run.path(), losses);
    for (const char* name : {"step-00000006", "step-00000008"}) {
      fs::remove_all(run.path() / "attempts/1/checkpoints" / name);
    }
    return StepMeantBy(run.path());
  };
  EXPECT_EQ(step_meant({1, 1, 1, 1, 20}), 4);
  EXPECT_EQ(step_meant({1, 1, 1, 1, 20, 1}), 4);
  EXPECT_EQ(step_meant({1, 1, 1, 20, 1, 1, 1, 1}), 4);
  EXPECT_EQ(step_meant({1, 1, 1, 1, 1e4}), 2);
  EXPECT_EQ(step_meant({1, 1, 1, 1, 20, 20, 20, 20}), 2);
}

TEST(SoundCheckpoint, ARunWithNoSoundCheckpointIsRefused) {
  const ScratchFolder run;
  WriteRun(run.path(), {1, 1e4});
  EXPECT_THAT(std::string(ResolveSoundCheckpoint(run.path()).status().message()),
              testing::ContainsRegex("no sound checkpoint.*step-00000002"));
}

}  // namespace
}  // namespace dsv
