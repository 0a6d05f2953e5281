#include "common/job/recipe.h"

#include <gmock/gmock.h>

#include "common/job/job_spec.h"
#include "common/system/files.h"
#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

using testing::HasSubstr;

v1::JobSpec Job(const std::string& keys) {
  return ParseJobYaml("{data: /d, model.pretrained: /m, " + keys + "}", "/").value();
}

std::string Refusal(const std::string& keys) {
  return std::string(CompleteJobSpec(Job(keys)).status().message());
}

void WriteModel(const std::filesystem::path& folder, const std::string& name,
                const std::string& fields = "") {
  std::filesystem::create_directories(folder);
  const std::string config = "{" + fields + R"("_class_name": ")" + name + "\"}";
  ASSERT_TRUE(WriteFileAtomically(folder / "config.json", config).ok());
}

TEST(Recipe, ACompletedJobIsAcceptedAgainAndLeavesSomeDefaultsOpen) {
  for (const std::string recipe : {"tune", "distill", "causal"}) {
    const v1::JobSpec job = CompleteJobSpec(Job("recipe: " + recipe)).value();
    EXPECT_EQ(CompleteJobSpec(job).status(), absl::OkStatus());
    EXPECT_EQ(job.training().batch_size(), 1);
    EXPECT_FALSE(job.training().has_timestep_shift());
    EXPECT_FALSE(job.training().has_image_share());
    EXPECT_FALSE(job.optimizer().has_beta1());
  }
}

TEST(Recipe, AKeyThatItCannotHonourIsRefusedByName) {
  EXPECT_THAT(Refusal("recipe: tune, lora.helper: /h, parallel.tensor_parallel: 1"),
              HasSubstr("the recipe tune cannot honour lora.helper, parallel.tensor_parallel;"));
  // The key is refused even at the value that is its default in other jobs.
  EXPECT_THAT(Refusal("recipe: distill, samples.denoising_steps: 30"),
              HasSubstr("cannot honour samples.denoising_steps"));
  EXPECT_THAT(Refusal("recipe: tune, distill.guidance: 2"), HasSubstr("honour distill.guidance"));
  EXPECT_THAT(Refusal("recipe: tune, training.precision: fp8"), HasSubstr("precision is fp8"));
  EXPECT_THAT(Refusal("recipe: tune, parallel.layout: ulysses"), HasSubstr("parallel.layout"));
  EXPECT_THAT(Refusal("recipe: distill, causal.chunk_frames: 2"), HasSubstr("distill.student"));
  EXPECT_THAT(
      Refusal("recipe: tune, parallel: {ranks: 2, data_parallel: 2}, training.batch_size: 3"),
      HasSubstr("a multiple of parallel.data_parallel"));
  EXPECT_THAT(Refusal("distill.guidance: 2"), HasSubstr("only a recipe reads distill.guidance"));
}

TEST(Recipe, AModelThatTheTrainerLacksIsTunedWithALora) {
  const ScratchFolder folder;
  WriteModel(folder.path() / "h3" / "transformer", "MiniMaxH3Transformer3DModel");
  WriteModel(folder.path() / "wan", "WanTransformer3DModel");
  v1::JobSpec job;
  job.mutable_model()->set_pretrained(folder.path() / "wan");
  ChooseRecipe(job);
  EXPECT_FALSE(IsRecipe(job));

  job.mutable_model()->set_pretrained(folder.path() / "h3");
  ChooseRecipe(job);
  ASSERT_EQ(FillRecipeDefaults(job), absl::OkStatus());
  EXPECT_EQ(job.recipe(), "tune");
  EXPECT_EQ(job.lora().rank(), 16);

  job.mutable_model()->set_pretrained(folder.path() / "wan" / "config.json");
  EXPECT_THAT(std::string(FillRecipeDefaults(job).message()), HasSubstr("a diffusers pipeline"));
}

std::string RefusalOfModel(const std::filesystem::path& model, const std::string& keys) {
  v1::JobSpec job = Job(keys);
  job.mutable_model()->set_pretrained(model);
  return std::string(FillRecipeDefaults(job).message());
}

TEST(Recipe, AModelThatItCannotTrainIsRefusedBeforeAnyClipIsEncoded) {
  const ScratchFolder scratch;
  const std::filesystem::path& folder = scratch.path();
  WriteModel(folder / "hunyuan", "HunyuanVideo15Transformer3DModel");
  WriteModel(folder / "a14b" / "transformer", "WanTransformer3DModel");
  WriteModel(folder / "a14b" / "transformer_2", "WanTransformer3DModel");
  for (const char* model : {"hunyuan", "a14b"}) {
    EXPECT_THAT(RefusalOfModel(folder / model, "recipe: distill"), HasSubstr("Wan 2.1, Wan 2.2"));
  }

  WriteModel(folder / "ltx", "LTX2VideoTransformer3DModel");
  WriteModel(folder / "t2v", "WanTransformer3DModel", R"("in_channels": 16, "out_channels": 16,)");
  WriteModel(folder / "i2v", "WanTransformer3DModel", R"("in_channels": 36, "out_channels": 16,)");
  EXPECT_EQ(RefusalOfModel(folder / "t2v", "recipe: causal"), "");
  for (const char* model : {"ltx", "i2v"}) {
    EXPECT_EQ(RefusalOfModel(folder / model, "recipe: distill"), "");
    EXPECT_THAT(RefusalOfModel(folder / model, "recipe: causal"), HasSubstr("for a causal model"));
  }
}

}  // namespace
}  // namespace dsv
