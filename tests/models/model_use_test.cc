#include "models/model_use.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "absl/strings/str_join.h"
#include "common/job/job_spec.h"
#include "common/system/status_macros.h"
#include "models/presets.h"
#include "models/stored/pretrained.h"
#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class ModelUseTest : public ::testing::Test {
 protected:
  void WriteModel(const std::string& name, const std::string& preset, bool from_images = false) {
    v1::ModelSpec spec;
    spec.set_preset(preset);
    ModelShape shape = NominalShape(ResolveModel(spec, /*on_gpu=*/true).value());
    if (from_images) shape.condition_channels = shape.channels + 4;
    std::filesystem::create_directories(folder_ / name);
    std::ofstream(folder_ / name / "config.json") << FamilyOf(shape).ToConfig(shape);
  }

  absl::StatusOr<std::vector<std::string>> Check(const std::vector<std::string>& keys) {
    job_.Clear();
    for (const std::string& key : keys) DSV_RETURN_IF_ERROR(SetJobKey(key, folder_.path(), job_));
    FillJobDefaults(job_);
    DSV_ASSIGN_OR_RETURN(*job_.mutable_model(), ResolveModel(job_.model(), /*on_gpu=*/true));
    const ModelShape shape = ReadPretrained(job_.model())->shape;
    DSV_RETURN_IF_ERROR(CheckJobForModel(job_, shape));
    return CheckModelUse(job_, shape, data_, resumed_);
  }

  // The warnings, or the refusal after "refused: ".
  std::string Outcome(const std::vector<std::string>& keys) {
    const auto warnings = Check(keys);
    return warnings.ok() ? absl::StrJoin(*warnings, "\n")
                         : "refused: " + warnings.status().ToString();
  }

  ScratchFolder folder_;
  v1::JobSpec job_;
  Manifest data_{.buckets = {{{5, 8, 8}, 3}}, .example = {.shape = {5, 8, 8}}};
  bool resumed_ = false;
};

testing::Matcher<std::string> Refused(const std::string& text) {
  return AllOf(StartsWith("refused"), HasSubstr(text));
}

testing::Matcher<std::string> Warned(const std::string& text) {
  return AllOf(testing::Not(StartsWith("refused")), HasSubstr(text));
}

TEST_F(ModelUseTest, ALoneExpertTrainsOnlyOnItsOwnLevels) {
  WriteModel("a_high_noise", "wan-14b");
  const std::string lone = "model.pretrained=a_high_noise";
  EXPECT_THAT(Outcome({lone}), Refused("set model.experts to high"));
  EXPECT_THAT(Outcome({lone, "model.experts=low"}), Refused("set model.experts to high"));
  EXPECT_THAT(Outcome({lone, "model.experts=both"}), Refused("holds one transformer"));
  EXPECT_THAT(Outcome({lone, "model.experts=high", "samples.every_steps=5"}),
              Refused("samples need both experts"));
  EXPECT_EQ(Outcome({lone, "model.experts=high"}), "");
  EXPECT_EQ(job_.model().expert_boundary(), 0.875);
  EXPECT_EQ(ReadPretrained(job_.model())->recipe.shift, 12);
  resumed_ = true;
  EXPECT_THAT(Outcome({lone}), Warned("set model.experts to high"));
}

TEST_F(ModelUseTest, AnExpertIsKnownByItsFolderOrItsShape) {
  WriteModel("makers/low_noise_model", "wan-14b");
  EXPECT_THAT(Outcome({"model.pretrained=makers"}), Refused("set model.experts to low"));
  EXPECT_EQ(Outcome({"model.pretrained=makers", "model.experts=low"}), "");

  WriteModel("pipeline/transformer", "wan-14b");
  std::ofstream(folder_ / "pipeline/model_index.json") << R"({"boundary_ratio": 0.75})";
  EXPECT_THAT(Outcome({"model.pretrained=pipeline"}), Refused("set model.experts to high"));
  WriteModel("pipeline/transformer_2", "wan-14b");
  EXPECT_EQ(Outcome({"model.pretrained=pipeline/transformer_2", "model.experts=low"}), "");
  EXPECT_EQ(job_.model().expert_boundary(), 0.75);

  WriteModel("renamed", "wan-14b", /*from_images=*/true);
  EXPECT_THAT(Outcome({"model.pretrained=renamed"}), Warned("set model.experts"));
}

TEST_F(ModelUseTest, SwappedExpertsAreRefused) {
  WriteModel("high_noise", "wan-14b");
  WriteModel("low_noise", "wan-14b");
  EXPECT_EQ(Outcome({"model.pretrained=high_noise", "model.pretrained_low_noise=low_noise"}), "");
  EXPECT_THAT(Outcome({"model.pretrained=low_noise", "model.pretrained_low_noise=high_noise"}),
              Refused("their names say otherwise"));
}

TEST_F(ModelUseTest, AnImageModelNeedsVideos) {
  WriteModel("text", "wan-14b");
  WriteModel("image", "wan-14b", /*from_images=*/true);
  const std::vector<std::string> image = {"model.pretrained=image", "model.experts=high"};
  EXPECT_EQ(Outcome(image), "");
  data_.buckets.push_back({{1, 8, 8}, 2});
  EXPECT_THAT(Outcome(image), Warned("2 of the 5 clips are stills"));
  data_.example.shape.frames = 1;
  EXPECT_THAT(Outcome(image), Refused("learns from videos"));
  EXPECT_EQ(Outcome({"model.pretrained=text"}), "");
}

TEST_F(ModelUseTest, Wan5bSaysWhenItTrainsForTextAlone) {
  WriteModel("5b", "wan-5b");
  EXPECT_THAT(Outcome({"model.pretrained=5b"}), Warned("training.image_share"));
  EXPECT_EQ(Outcome({"model.pretrained=5b", "training.image_share=0.5"}), "");
}

TEST_F(ModelUseTest, TimestepKeysMustLeaveSomethingToDraw) {
  WriteModel("wan", "wan-14b");
  const std::string model = "model.pretrained=wan";
  EXPECT_THAT(Outcome({model, "training.logit_std=2"}), Refused("timestep_sampling: logit_normal"));
  EXPECT_THAT(Outcome({model, "training.min_timestep=0.6", "training.max_timestep=0.5"}),
              Refused("are 0.6 and 0.5"));
  EXPECT_THAT(Outcome({model, "model.experts=high", "training.max_timestep=0.8"}),
              Refused("would go to the high-noise expert"));
  EXPECT_EQ(Outcome({model, "model.experts=low", "training.max_timestep=0.8"}), "");
}

}  // namespace
}  // namespace dsv
