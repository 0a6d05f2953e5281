#include "common/data/manifest.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/data/clip_list.h"
#include "common/data/job_data.h"
#include "common/job/job_spec.h"
#include "tests/support/mutation.h"
#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

using ::testing::HasSubstr;

constexpr char kManifest[] = R"({
  "format": "dsv-prepared", "format_version": 1, "space": "latent", "model": "wan",
  "stride": [4, 8, 8], "channels": 16, "text_dim": 64, "text_tokens": 32, "empty_text": "e",
  "clips": [
    {"source": "a.mp4", "caption": "a [cat]", "file": "clips/a", "shape": [16, 5, 6, 7],
     "fps": 12.5, "split": "train"},
    {"source": "b.png", "caption": "", "file": "clips/b", "shape": [16, 1, 2, 2],
     "fps": null, "split": "validation"}],
  "a later key": 3})";

void Write(const std::filesystem::path& folder, const std::string& manifest) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "manifest.json") << manifest;
}

absl::StatusOr<PreparedData> ParseManifest(const std::string& text) {
  static const ScratchFolder folder;
  Write(folder / "data", text);
  return OpenPreparedData(folder / "data");
}

TEST(ManifestTest, ReadsEveryKeyAndIgnoresUnknownOnes) {
  const absl::StatusOr<PreparedData> data = ParseManifest(kManifest);
  ASSERT_TRUE(data.ok()) << data.status();
  const Manifest& manifest = data->manifest;
  EXPECT_EQ(manifest.space, DataSpace::kLatent);
  EXPECT_EQ(manifest.stride, (ClipShape{4, 8, 8}));
  EXPECT_EQ(manifest.example.shape, (ClipShape{5, 6, 7}));
  EXPECT_EQ(manifest.example.fps, 12.5);
  EXPECT_EQ(manifest.training_draws, 1);
  EXPECT_EQ(manifest.validation_clips, 1);
  EXPECT_EQ(data->clips->At(1)->file, "clips/b");
}

TEST(ManifestTest, AHubModelIsNamedWithItsCommit) {
  const std::string pinned =
      absl::StrReplaceAll(kManifest, {{"\"wan\"", R"("some/wan", "model_commit": "c0ffee")"}});
  EXPECT_EQ(ParseManifest(pinned)->manifest.model, "some/wan@c0ffee");
}

// A parser that took quadratic time would need minutes for each of these.
TEST(ManifestTest, ADatasetsOwnLongManifestIsRefusedInAnyShape) {
  std::string rows = "{}", keyed = R"("first": {})";
  for (int row = 0; row < 400'000; ++row) {
    rows += R"(,{"video":"a"})";
    absl::StrAppend(&keyed, ",\"", row, "\":{}");
  }
  for (const std::string& text :
       {"[" + rows + "]", "{" + keyed + "}", R"({"data":{"train":[)" + rows + "]}}",
        R"({"videos":{)" + keyed + "}}", R"({"clips":[{"frames":[)" + rows + "]}]}"}) {
    EXPECT_THAT(ParseManifest(text).status().ToString(), HasSubstr("format is missing"));
  }
}

TEST(ManifestTest, TheExampleIsAVideoIfThereIsOne) {
  const std::string still_first = absl::StrReplaceAll(
      kManifest, {{"5, 6, 7]", "1, 6, 7]"}, {"1, 2, 2]", "3, 2, 2]"}, {"validation", "train"}});
  EXPECT_EQ(ParseManifest(still_first)->manifest.example.file, "clips/b");
}

TEST(JobDataTest, DatasetsMustSuitEachOtherAndTheirTriggers) {
  const ScratchFolder folder;
  Write(folder / "a", kManifest);
  Write(folder / "other", absl::StrReplaceAll(kManifest, {{"64", "48"}}));
  std::filesystem::create_directory(folder / "my clips");
  const auto spec = [&](const char* yaml) {
    return CompleteJobSpec(ParseJobYaml(yaml, folder / "").value()).value();
  };
  const auto refusal = [&](const char* yaml) {
    return ReadJobData(spec(yaml)).status().ToString();
  };

  v1::JobSpec mixed =
      spec("{datasets: [a, {data: a, repeats: 9}], epochs: 1.1, training.batch_size: 1}");
  ASSERT_TRUE(ResolveEpochs(ReadJobData(mixed)->summary, mixed).ok());
  EXPECT_EQ(mixed.steps(), 11);
  EXPECT_THAT(refusal("datasets: [a, other]"), HasSubstr("with the same --model"));
  EXPECT_THAT(refusal("datasets: [{data: a, trigger: ohwx}]"), HasSubstr("--trigger=ohwx"));
  EXPECT_THAT(refusal("{data: my clips, model.pretrained: /wan}"),
              HasSubstr("/my clips-prepared' --model /wan`"));
  EXPECT_THAT(InspectJobData(spec("data: a")).status().ToString(), HasSubstr("clips/a: No such"));
}

TEST(ManifestTest, NamesTheKeyAtFault) {
  const std::array<std::string, 3> cases[] = {
      {"\"format_version\": 1", "\"format_version\": 3", "a newer release"},
      {"dsv-prepared", "other", "format is \"other\"; allowed: dsv-prepared"},
      {"latent", "sound", "space is \"sound\"; allowed: pixel, latent"},
      {"\"text_dim\": 64,", "", "text_dim is missing"},
      {"[16, 5, 6, 7]", "[3, 5, 6, 7]", "clips[0].shape is [3,5,6,7]"},
      {"[16, 1, 2, 2]", "[16, 0, 2, 2]", "clips[1].shape[1] is 0"},
      {"clips/a", "clips/../../a", "inside the folder"},
      {"clips/a", "/a", "inside the folder"},
      {"\"train\"", "\"validation\"", "no clip for training"}};
  for (const auto& [from, to, message] : cases) {
    EXPECT_THAT(ParseManifest(absl::StrReplaceAll(kManifest, {{from, to}})).status().ToString(),
                HasSubstr(message));
  }
}

TEST(ManifestTest, AnyDamagedManifestIsSoundOrRefused) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int read = 0;
  for (int round = 0; round < 2000; ++round) {
    const absl::StatusOr<PreparedData> data = ParseManifest(Mutate(kManifest, random));
    if (!data.ok()) {
      EXPECT_EQ(data.status().code(), absl::StatusCode::kInvalidArgument);
      continue;
    }
    ++read;
    for (const auto& [shape, clips] : data->manifest.buckets) {
      EXPECT_GT(shape.frames * shape.height * shape.width * data->manifest.channels, 0);
    }
  }
  EXPECT_GT(read, 20);
}

}  // namespace
}  // namespace dsv
