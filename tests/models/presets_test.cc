#include "models/presets.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "absl/strings/str_replace.h"
#include "models/wan/config.h"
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

TEST(ModelPresetsTest, ParameterCountsMatchThePublishedModels) {
  EXPECT_EQ(CountParameters(PresetShape("wan-1.3b")), 1'418'996'800);
  EXPECT_EQ(CountParameters(PresetShape("wan-5b")), 4'999'787'712);
  EXPECT_EQ(CountParameters(PresetShape("wan-14b")), 14'288'491'584);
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

  void WriteConfig(const std::string& from = "", const std::string& to = "") {
    std::ofstream(folder_ / "transformer/config.json")
        << absl::StrReplaceAll(ModelConfigJson(PresetShape("wan-5b")), {{from, to}});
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
  WriteConfig("\"image_dim\": null", "\"image_dim\": 1280");
  EXPECT_THAT(Refusal(), HasSubstr("image-to-video"));
  WriteConfig("\"in_channels\": 48", "\"in_channels\": 36");
  EXPECT_THAT(Refusal(), HasSubstr("image-to-video"));
  WriteConfig("WanTransformer", "WanVACETransformer");
  EXPECT_THAT(Refusal(), HasSubstr("WanVACETransformer3DModel"));
  WriteConfig();
  std::filesystem::create_directory(folder_ / "transformer_2");
  EXPECT_THAT(Refusal(), HasSubstr("two-expert"));
}

TEST_F(PretrainedTest, AnyDamagedConfigIsSoundOrRefused) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int read = 0;
  for (int round = 0; round < 2000; ++round) {
    std::filesystem::remove(folder_ / "transformer/config.json");
    std::ofstream(folder_ / "transformer/config.json")
        << Mutate(ModelConfigJson(PresetShape("wan-5b")), random);
    if (const absl::StatusOr<ModelShape> shape = ReadModelConfig(folder_.path()); shape.ok()) {
      EXPECT_GT(CountParameters(*shape), 0);
      ++read;
    }
  }
  EXPECT_GT(read, 20);
}

}  // namespace
}  // namespace dsv
