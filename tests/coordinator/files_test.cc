// The run's folder, and the roots that confine a job's paths.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "coordinator/run_folder/run_folder.h"
#include "coordinator/scheduling/path_roots.h"
#include "tests/support/scratch_folder.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::EndsWith;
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

TEST(MetricsFileTest, HoldsEachStepOnceAfterACrashAndAResume) {
  const ScratchFolder folder;
  const fs::path path = folder / "metrics.jsonl";
  MetricsFile before(path);
  for (int step = 1; step <= 2000; ++step) ASSERT_TRUE(before.Append(Step(step, 1)).ok());
  std::ofstream(path, std::ios::app) << R"({"step":2)";

  MetricsFile after(path);
  ASSERT_TRUE(after.Append(Step(2001, 1)).ok());
  EXPECT_THAT(Lines(path).at(2000), StartsWith(R"({"step":2001,)"));
  ASSERT_TRUE(after.Append(Step(11, 0.5)).ok());
  const std::vector<std::string> lines = Lines(path);
  ASSERT_EQ(lines.size(), 11);
  EXPECT_THAT(lines[9], AllOf(StartsWith(R"({"step":10,"loss":1.0,)"), EndsWith("}")));
  EXPECT_THAT(lines[10], StartsWith(R"({"step":11,"loss":0.5,)"));
  ASSERT_TRUE(after.RewindTo(0).ok());
  EXPECT_EQ(fs::file_size(path), 0);
}

TEST(MetricsFileTest, WritesEveryFieldAsPlainJson) {
  const ScratchFolder folder;
  v1::StepMetrics step = Step(1, 0);
  step.mutable_times()->set_data_seconds(0.25);
  step.add_rank_attention_seconds(1.5);
  ASSERT_TRUE(MetricsFile(folder / "a").Append(step).ok());
  // A field of a kind that the writer does not know would be null.
  EXPECT_THAT(Lines(folder / "a")[0],
              AllOf(Not(HasSubstr("null")), Not(HasSubstr("validation_loss")),
                    HasSubstr(R"("times":{"data_seconds":0.25,)"),
                    HasSubstr(R"("rank_attention_seconds":[1.5])")));
  ASSERT_TRUE(MetricsFile(folder / "a").Append(Step(1, std::nan(""))).ok());
  EXPECT_THAT(Lines(folder / "a")[0], HasSubstr(R"("loss":null)"));
}

TEST(MetricsFileTest, DoesNotWriteThroughALink) {
  const ScratchFolder folder;
  std::ofstream(folder / "precious") << "text\n";
  fs::create_symlink("precious", folder / "metrics.jsonl");
  EXPECT_FALSE(MetricsFile(folder / "metrics.jsonl").Append(Step(1, 1)).ok());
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

}  // namespace
}  // namespace dsv::coordinator
