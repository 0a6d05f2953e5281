// The run's folder, and the roots that confine a job's paths.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/run/step_journal.h"
#include "common/system/files.h"
#include "coordinator/run_folder/run_folder.h"
#include "coordinator/run_folder/tensorboard_file.h"
#include "coordinator/scheduling/path_roots.h"
#include "tests/support/scratch_folder.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

v1::StepMetrics Step(int64_t number, double loss) {
  v1::StepMetrics step;
  step.set_step(number);
  step.set_loss(loss);
  return step;
}

std::vector<std::string> Lines(const fs::path& path) {
  return absl::StrSplit(*ReadFile(path), '\n', absl::SkipEmpty());
}

TEST(HistoryTest, HoldsEachStepOnceAfterACrashAndAResume) {
  const ScratchFolder folder;
  const fs::path path = folder / "metrics.jsonl";
  History before(folder.path());
  for (int step = 1; step <= 2000; ++step) ASSERT_TRUE(before.Add(Step(step, 1), {}).ok());
  std::ofstream(path, std::ios::app) << R"({"step":2)";

  History after(folder.path());
  for (const int step : {2000, 2001}) ASSERT_TRUE(after.Add(Step(step, 1), {}).ok());
  EXPECT_THAT(Lines(path).at(2000), StartsWith(R"({"step":2001,)"));
  after.ResumeFrom(10);
  ASSERT_TRUE(after.SetAsideAfter(10, folder / "aside").ok());
  ASSERT_TRUE(after.Add(Step(11, 0.5), {}).ok());
  const std::vector<std::string> lines = Lines(path);
  ASSERT_EQ(lines.size(), 11);
  EXPECT_THAT(lines[9], AllOf(StartsWith(R"({"step":10,"loss":1.0,)"), EndsWith("}")));
  EXPECT_THAT(lines[10], StartsWith(R"({"step":11,"loss":0.5,)"));
  EXPECT_EQ(Lines(folder / "aside").size(), 1991);
}

TEST(HistoryTest, WritingDoesNotBringBackADeletedRun) {
  const ScratchFolder folder;
  StepJournal journal(AttemptPath(folder / "run", 1));
  journal.Add(Step(1, 1));
  EXPECT_FALSE(journal.Flush().ok());
  EXPECT_FALSE(TensorBoardFile(folder / "run/tensorboard").Append(Step(1, 1), {}).ok());
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
}

TEST(HistoryTest, FillsAGapFromTheJournalsOfSeveralAttempts) {
  const ScratchFolder folder;
  for (const auto& [attempt, first, last] : {std::tuple(1, 1, 6), std::tuple(3, 5, 8)}) {
    ASSERT_TRUE(CreateFolders(AttemptPath(folder.path(), attempt)).ok());
    StepJournal journal(AttemptPath(folder.path(), attempt));
    for (int step = first; step <= last; ++step) journal.Add(Step(step, attempt));
    ASSERT_TRUE(journal.Flush().ok());
  }
  History history(folder.path());
  for (const int step : {1, 2, 9}) ASSERT_TRUE(history.Add(Step(step, 9), {}).ok());
  EXPECT_EQ(Lines(folder / "metrics.jsonl").size(), 2);
  ASSERT_TRUE(history.Complete(8, 3).ok());
  std::string losses;
  for (const std::string& line : Lines(folder / "metrics.jsonl")) {
    losses += line[line.find("loss") + 6];
  }
  EXPECT_EQ(losses, "991133339");
}

std::vector<Verdict> Sound(const std::vector<int64_t>& steps) {
  std::vector<Verdict> verdicts;
  verdicts.reserve(steps.size());
  for (const int64_t step : steps) verdicts.push_back({.step = step});
  return verdicts;
}

TEST(RetentionTest, MilestonesOutlastPauses) {
  const Retention three{.keep = 3, .every_steps = 10, .last_step = 45};
  EXPECT_THAT(three.Kept(Sound({10, 20, 30, 31, 32})), ElementsAre(true, true, true, false, true));
  EXPECT_THAT(three.Kept(Sound({10, 20, 30, 32, 40})), ElementsAre(false, true, true, false, true));
  EXPECT_THAT(three.Kept(Sound({20, 30, 40, 45})), ElementsAre(false, true, true, true));
  EXPECT_THAT(three.Kept(Sound({1, 2, 3, 4})), ElementsAre(false, true, true, true));
}

TEST(RetentionTest, OnlyACheckpointThatHasBeenTriedReplacesTheLastSoundOne) {
  const Retention one{.keep = 1, .every_steps = 10, .last_step = 40};
  EXPECT_THAT(one.Kept({{.step = 10}, {.step = 20}, {.step = 30, .untried = true}}),
              ElementsAre(false, true, true));
  EXPECT_THAT(one.Kept({{.step = 10, .best = true}, {.step = 20}, {.step = 30, .sound = false}}),
              ElementsAre(true, true, true));
  EXPECT_THAT(one.Kept({{.step = 30}, {.step = 40, .untried = true}}), ElementsAre(false, true));
}

TEST(RunLayoutTest, ALaterAttemptReplacesTheStepsThatItTookAgain) {
  const ScratchFolder folder;
  for (const char* path :
       {"1/checkpoints/step-10", "1/checkpoints/step-20", "1/checkpoints/step-30",
        "2/checkpoints/step-15", "10/checkpoints/step-25.partial", "notes"}) {
    fs::create_directories(folder / "attempts" / path);
  }
  const RunContents run = *ReadRunFolder(folder.path());
  EXPECT_EQ(run.last_attempt, 10);
  EXPECT_THAT(run.checkpoints,
              ElementsAre(Field(&StoredCheckpoint::step, 10), Field(&StoredCheckpoint::step, 15)));
  EXPECT_EQ(run.leftovers.size(), 3);
}

TEST(MetricsFileTest, WritesEveryFieldAsPlainJson) {
  const ScratchFolder folder;
  v1::StepMetrics step = Step(1, 0);
  step.mutable_times()->set_data_seconds(0.25);
  step.add_rank_attention_seconds(1.5);
  step.set_expert("high");
  ASSERT_TRUE(MetricsFile(folder / "a").Append({&step, 1}, {}).ok());
  // A field of a kind that the writer does not know would be null.
  EXPECT_THAT(Lines(folder / "a")[0],
              AllOf(Not(HasSubstr("null")), Not(HasSubstr("validation_loss")),
                    HasSubstr(R"("times":{"data_seconds":0.25,)"),
                    HasSubstr(R"("rank_attention_seconds":[1.5])")));
  ASSERT_TRUE(MetricsFile(folder / "b").Append(std::vector{Step(1, std::nan(""))}, {}).ok());
  EXPECT_THAT(Lines(folder / "b")[0], HasSubstr(R"("loss":null)"));
}

TEST(MetricsFileTest, AWriterThatWasOvertakenDoublesNoLine) {
  const ScratchFolder folder;
  const MetricsFile file(folder / "metrics.jsonl");
  const MetricsFile::End seen_by_both = *file.FindEnd();
  ASSERT_TRUE(file.Append(std::vector{Step(1, 1), Step(2, 1)}, seen_by_both).ok());
  EXPECT_TRUE(absl::IsAborted(file.Append(std::vector{Step(1, 1)}, seen_by_both)));
  EXPECT_EQ(Lines(folder / "metrics.jsonl").size(), 2);
}

TEST(MetricsFileTest, DoesNotWriteThroughALink) {
  const ScratchFolder folder;
  std::ofstream(folder / "precious") << "text\n";
  fs::create_symlink("precious", folder / "metrics.jsonl");
  EXPECT_FALSE(MetricsFile(folder / "metrics.jsonl").Append(std::vector{Step(1, 1)}, {}).ok());
  EXPECT_EQ(*ReadFile(folder / "precious"), "text\n");
}

TEST(PathRootsTest, FollowsDotsAndLinksAsTheKernelWould) {
  const ScratchFolder folder;
  const std::string root = folder / "root";
  fs::create_directories(root + "/data");
  fs::create_directories(root + "/nested");
  fs::create_directories(folder / "outside/deep");
  fs::create_symlink("../outside/deep", root + "/out");
  fs::create_symlink("loop", root + "/loop");
  fs::create_directories(root + "/hop");
  fs::create_symlink("../hop", root + "/nested/hop");
  fs::create_symlink(folder / "outside", root + "/hop/away");
  const PathRoots roots = *PathRoots::Create({root + "/"});

  EXPECT_EQ(*roots.Confine("data", root + "/missing/../data/."), root + "/data");
  for (const char* escape : {"/..", "-not", "/out", "/out/../data", "/missing/../out", "/nested"}) {
    EXPECT_TRUE(absl::IsPermissionDenied(roots.Confine("data", root + escape).status())) << escape;
  }
  EXPECT_FALSE(roots.Confine("data", root + "/loop").ok());
  EXPECT_FALSE(roots.Confine("data", root + std::string("/data\0/x", 8)).ok());

  EXPECT_EQ(*PathRoots().Confine("data", root + "/out/"), root + "/out");
  EXPECT_EQ(*PathRoots().Confine("data", root + "/out/.."), folder / "outside");
}

TEST(PathRootsTest, ASnapshotMayLinkToItsOwnBlobsAlone) {
  const ScratchFolder folder;
  const std::string snapshot = folder / "repo/snapshots/1";
  fs::create_directories(snapshot);
  fs::create_symlink("../../blobs/a", snapshot + "/weights");
  const PathRoots roots = *PathRoots::Create({snapshot});
  EXPECT_TRUE(roots.Confine("model", snapshot).ok());
  EXPECT_FALSE(roots.Confine("output", folder / "repo/blobs/run").ok());
  fs::create_symlink("../../../other/blobs/a", snapshot + "/theirs");
  EXPECT_FALSE(roots.Confine("model", snapshot).ok());
}

}  // namespace
}  // namespace dsv::coordinator
