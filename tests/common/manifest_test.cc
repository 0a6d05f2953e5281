#include "common/manifest.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_replace.h"
#include "tests/support/mutation.h"

namespace dsv {
namespace {

constexpr char kManifest[] = R"({
  "format": "dsv-prepared", "format_version": 1, "space": "latent", "model": "wan",
  "stride": [4, 8, 8], "channels": 16, "text_dim": 64, "text_tokens": 32, "empty_text": "e",
  "clips": [
    {"source": "a.mp4", "caption": "a [cat]", "file": "clips/a", "shape": [16, 5, 6, 7],
     "fps": 12.5, "split": "train"},
    {"source": "b.png", "caption": "", "file": "clips/b", "shape": [16, 1, 2, 2],
     "fps": null, "split": "validation"}],
  "a later key": 3})";

TEST(ManifestTest, ReadsEveryKeyAndIgnoresUnknownOnes) {
  const absl::StatusOr<Manifest> manifest = ParseManifest(kManifest);
  ASSERT_TRUE(manifest.ok()) << manifest.status();
  EXPECT_EQ(manifest->space, DataSpace::kLatent);
  EXPECT_EQ(manifest->stride, (ClipShape{4, 8, 8}));
  ASSERT_EQ(manifest->clips.size(), 2);
  EXPECT_EQ(manifest->clips[0].shape, (ClipShape{5, 6, 7}));
  EXPECT_EQ(manifest->clips[0].fps, 12.5);
  EXPECT_TRUE(manifest->clips[1].validation);
}

TEST(ManifestTest, NamesTheKeyAtFault) {
  const std::array<std::string, 3> cases[] = {
      {"\"format_version\": 1", "\"format_version\": 2", "a newer release"},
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
                ::testing::HasSubstr(message));
  }
}

TEST(ManifestTest, AnyDamagedManifestIsSoundOrRefused) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int read = 0;
  for (int round = 0; round < 5000; ++round) {
    const absl::StatusOr<Manifest> manifest = ParseManifest(Mutate(kManifest, random));
    if (!manifest.ok()) {
      EXPECT_EQ(manifest.status().code(), absl::StatusCode::kInvalidArgument);
      continue;
    }
    ++read;
    for (const ManifestClip& clip : manifest->clips) {
      EXPECT_GT(clip.shape.frames * clip.shape.height * clip.shape.width * manifest->channels, 0);
    }
  }
  EXPECT_GT(read, 20);
}

}  // namespace
}  // namespace dsv
