#include "models/presets.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "absl/strings/str_replace.h"
#include "models/stored/pretrained.h"
#include "tests/support/mutation.h"
#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

using ::testing::HasSubstr;

ModelShape PresetShape(const std::string& name) {
  v1::ModelSpec spec;
  spec.set_preset(name);
  return NominalShape(ResolveModel(spec, /*on_gpu=*/true).value());
}

std::string ConfigOf(const ModelShape& shape) { return FamilyOf(shape).ToConfig(shape); }

TEST(ModelPresetsTest, ParameterCountsMatchThePublishedModels) {
  EXPECT_EQ(CountParameters(PresetShape("wan-1.3b")), 1'418'996'800);
  EXPECT_EQ(CountParameters(PresetShape("wan-5b")), 4'999'787'712);
  EXPECT_EQ(CountParameters(PresetShape("wan-14b")), 14'288'491'584);
  EXPECT_NEAR(CountParameters(PresetShape("hunyuan-video-1.5")), 8.3e9, 0.05e9);
  EXPECT_NEAR(CountParameters(PresetShape("dsv-0.8b")), 0.8e9, 0.05e9);
  EXPECT_NEAR(CountParameters(PresetShape("dsv-2.7b")), 2.7e9, 0.05e9);
  EXPECT_NEAR(CountParameters(PresetShape("dsv-30b")), 30e9, 0.5e9);
}

TEST(ModelPresetsTest, DefaultsSuitTheDeviceAndTheData) {
  for (const DataSpace space : {DataSpace::kPixel, DataSpace::kLatent}) {
    const Manifest data{.space = space, .channels = space == DataSpace::kPixel ? 3 : 16};
    for (const bool on_gpu : {false, true}) {
      v1::ModelSpec spec;
      spec.set_blocks(7);
      const v1::ModelSpec resolved = ResolveModel(spec, on_gpu, space).value();
      EXPECT_EQ(resolved.preset(), on_gpu ? "small" : "tiny");
      EXPECT_EQ(resolved.blocks(), 7);
      EXPECT_EQ(ResolveModel(resolved, !on_gpu)->DebugString(), resolved.DebugString());
      const ModelShape shape = ShapeForData(resolved, data).value();
      EXPECT_GE(shape.width(), shape.patch_values());
    }
  }
}

class PretrainedTest : public ::testing::Test {
 protected:
  PretrainedTest() {
    std::filesystem::create_directory(folder_ / "transformer");
    spec_.set_pretrained(folder_.path());
    WriteConfig();
  }

  void WriteConfig(const std::string& from = "", const std::string& to = "",
                   const std::string& preset = "wan-5b") {
    std::ofstream(folder_ / "transformer/config.json")
        << absl::StrReplaceAll(ConfigOf(PresetShape(preset)), {{from, to}});
  }

  std::string Refusal() const { return ResolveModel(spec_, true).status().ToString(); }

  ScratchFolder folder_;
  v1::ModelSpec spec_;
};

TEST_F(PretrainedTest, ItsConfigFixesEverySize) {
  const v1::ModelSpec resolved = ResolveModel(spec_, false).value();
  EXPECT_EQ(resolved.heads(), 24);
  EXPECT_TRUE(ResolveModel(resolved, false).ok());
  EXPECT_EQ(ShapeForData(resolved, {.channels = 48, .text_dim = 4096}).value(),
            PresetShape("wan-5b"));
  EXPECT_THAT(ShapeForData(resolved, {.channels = 3, .text_dim = 64}).status().ToString(),
              HasSubstr("prepare the clips with `--model`"));
  spec_.set_heads(8);
  EXPECT_THAT(Refusal(), HasSubstr("model.heads is 8, but model.pretrained fixes it at 24"));
}

TEST_F(PretrainedTest, OtherKindsAreRefusedByName) {
  WriteConfig("\"in_channels\": 48", "\"in_channels\": 148");
  EXPECT_THAT(Refusal(), HasSubstr("it takes 148 channels"));
  WriteConfig("WanTransformer", "WanVACETransformer");
  EXPECT_THAT(Refusal(), HasSubstr("WanVACETransformer3DModel"));
  WriteConfig("\"use_meanflow\": false", "\"use_meanflow\": true", "hunyuan-video-1.5");
  EXPECT_THAT(Refusal(), HasSubstr("step-distilled"));
}

TEST_F(PretrainedTest, AnImageModelNeedsDataWithImages) {
  WriteConfig("\"in_channels\": 48", "\"in_channels\": 100");
  const v1::ModelSpec resolved = ResolveModel(spec_, false).value();
  Manifest data{.channels = 48, .text_dim = 4096};
  EXPECT_THAT(ShapeForData(resolved, data).status().ToString(), HasSubstr("image-to-video"));
  data.clip_tensors = {"condition"};
  EXPECT_TRUE(ShapeForData(resolved, data)->image_to_video);
}

TEST_F(PretrainedTest, TwoExpertsTakeThePipelinesBoundaryButNotItsShift) {
  spec_.set_experts("low");
  EXPECT_THAT(Refusal(), HasSubstr("does not have two experts"));
  std::filesystem::copy(folder_ / "transformer", folder_ / "transformer_2");
  std::ofstream(folder_ / "model_index.json") << R"({"boundary_ratio": 0.75})";
  std::filesystem::create_directory(folder_ / "scheduler");
  std::ofstream(folder_ / "scheduler/scheduler_config.json")
      << R"({"_class_name": "UniPCMultistepScheduler", "flow_shift": 3})";
  const std::vector<ExpertSpec> experts = ExpertsOf(ResolveModel(spec_, false).value());
  ASSERT_EQ(experts.size(), 2);
  EXPECT_EQ(experts[0].least_sigma, 0.75);
  EXPECT_FALSE(experts[0].learns);
  EXPECT_EQ(ReadPretrained(spec_)->recipe.shift, 12);
  spec_.set_pretrained(folder_ / "transformer_2");
  spec_.clear_experts();
  EXPECT_THAT(Refusal(), HasSubstr("one of two experts"));
}

TEST_F(PretrainedTest, AnyDamagedConfigIsSoundOrRefused) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int read = 0;
  for (int round = 0; round < 2000; ++round) {
    std::filesystem::remove(folder_ / "transformer/config.json");
    std::ofstream(folder_ / "transformer/config.json")
        << Mutate(ConfigOf(PresetShape(round % 2 == 0 ? "wan-5b" : "hunyuan-video-1.5")), random);
    if (const absl::StatusOr<ModelShape> shape =
            ReadModelConfig(folder_ / "transformer/config.json");
        shape.ok()) {
      EXPECT_GT(CountParameters(*shape), 0);
      ++read;
    }
  }
  EXPECT_GT(read, 20);
}

}  // namespace
}  // namespace dsv
