#include "common/job/job_settings.h"

#include <gmock/gmock.h>

#include "common/job/hub_name.h"
#include "common/job/job_spec.h"
#include "common/job/sample_size.h"

namespace dsv {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

v1::JobSpec Parse(const std::string& keys) {
  return ParseJobYaml("{" + keys + "}", "/no/such").value();
}

std::vector<std::string> Described(const v1::JobSpec& before, const v1::JobSpec& now) {
  std::vector<std::string> lines;
  for (const v1::SettingChange& change : ChangedSettings(before, now)) {
    lines.push_back(DescribeChange(change));
  }
  return lines;
}

// What changes when a job that names the keys `asked` resumes a run with the keys `run`.
std::vector<std::string> Changes(const std::string& run, const std::string& asked) {
  return Described(Parse(run), InheritSettings(Parse(run), Parse(asked)));
}

TEST(JobSettings, AKeyThatIsLeftOutKeepsItsValue) {
  EXPECT_THAT(
      Changes("steps: 100, checkpoint.keep: 20, optimizer: {learning_rate: 0.5, beta1: 0.5},"
              "samples.prompts: [a, b], datasets: [{data: /d, repeats: 2}]",
              "steps: 120, optimizer.beta1: 0"),
      ElementsAre("optimizer.beta1: 0.5 -> 0", "steps: 100 -> 120"));
}

TEST(JobSettings, ARunWithEveryDefaultIsInheritedWholeAndMayBeRepeated) {
  const v1::JobSpec run = CompleteJobSpec(Parse("data: d, model.patch_size: [1, 2, 2]")).value();
  EXPECT_THAT(Described(run, InheritSettings(run, {})), IsEmpty());
  EXPECT_THAT(Described(run, InheritSettings(run, run)), IsEmpty());
}

TEST(JobSettings, AListIsReplacedWhole) {
  EXPECT_THAT(Changes("samples.prompts: [a, b]", "samples.prompts: [c]"),
              ElementsAre("samples.prompts: [a, b] -> [c]"));
  EXPECT_THAT(Changes("datasets: [/a, {data: /b, repeats: 2}]", "datasets: [/a, /b]"),
              ElementsAre("datasets.repeats: [absent, 2] -> absent"));
  EXPECT_THAT(Changes("samples.negative_prompt: a", "samples.negative_prompt: ''"),
              ElementsAre("samples.negative_prompt: a -> ''"));
}

TEST(JobSettings, AChangeDropsTheKeysThatDependedOnTheOldValue) {
  EXPECT_THAT(Changes("epochs: 2", "steps: 9"),
              ElementsAre("epochs: 2 -> absent", "steps: absent -> 9"));
  const std::string budget = "sparsity: {rule: budget, density: 0.125}";
  EXPECT_THAT(Changes(budget, "sparsity.density: 0.125"), IsEmpty());
  EXPECT_THAT(Changes(budget, "sparsity.tolerance: 0.2"),
              ElementsAre("sparsity.density: 0.125 -> absent", "sparsity.rule: budget -> absent",
                          "sparsity.tolerance: absent -> 0.2"));
  const std::string mesh = "parallel: {ranks: 4, data_parallel: 2}";
  EXPECT_THAT(Changes(mesh, "parallel.ranks: 4"), IsEmpty());
  EXPECT_THAT(Changes(mesh, "parallel.ranks: 3"),
              ElementsAre("parallel.data_parallel: 2 -> absent", "parallel.ranks: 4 -> 3"));
}

TEST(JobSettings, WhereToResumeAndWhatToPermitAreNeverInherited) {
  const v1::JobSpec run =
      Parse("seed: 3, output: a, checkpoint: {resume_from: b, allow_changed_inputs: true}");
  EXPECT_EQ(JobSpecToYaml(InheritSettings(run, {})), "seed: 3\n");
  EXPECT_FALSE(InheritSettings(run, Parse("checkpoint.inherit_settings: false")).has_seed());
}

TEST(JobSettings, AHubNameStandsForTheRunsCommitUnlessItNamesARevision) {
  const std::string run = "model.pretrained: /cache/models--someone--wan-1.3b/snapshots/abc";
  EXPECT_THAT(Changes(run, "model.pretrained: someone/wan-1.3b"), IsEmpty());
  for (const std::string other : {"someone/wan-1.3b@main", "someone/wan-14b"}) {
    EXPECT_THAT(Changes(run, "model.pretrained: '" + other + "'"),
                ElementsAre(testing::EndsWith("-> " + other)));
  }
  for (const char* path : {"a/b@", "a@b/c", "a/b/c", "./b", "a/b.safetensors"}) {
    EXPECT_FALSE(HasFormOfHubName(path)) << path;
  }
}

TEST(SampleSize, IsCountedInLatentsAndMustFillWholePatches) {
  const auto size = [](const std::string& keys) {
    return SampleSize(Parse("samples: {" + keys + "}").samples(), {3, 4, 6}, {4, 8, 8}, {1, 2, 2});
  };
  EXPECT_EQ(*size(""), (ClipShape{3, 4, 6}));
  EXPECT_EQ(*size("frames: 81"), (ClipShape{21, 4, 6}));
  for (const std::string text : {"832x480", "832X480", "832 x 480", "832×480", "832*480"}) {
    EXPECT_EQ(*size("size: " + text), (ClipShape{3, 60, 104})) << text;
  }
  const auto refusal = [&](const std::string& keys) { return size(keys).status().ToString(); };
  EXPECT_THAT(refusal("frames: 80"), HasSubstr("frames is 80; allowed for this model: 1, 5, 9"));
  EXPECT_THAT(refusal("size: 840x480"), HasSubstr("width is 840; allowed for this model: 16, 32"));
  for (const std::string text : {"480", "480p", "0x16", "16x16x16", "16x99999"}) {
    EXPECT_THAT(refusal("size: " + text), HasSubstr("allowed: WIDTHxHEIGHT")) << text;
  }
}

}  // namespace
}  // namespace dsv
