#include "client/local/run_request.h"

#include <gmock/gmock.h>

#include "common/job/job_spec.h"
#include "common/system/files.h"
#include "tests/support/scratch_folder.h"

namespace dsv::client {
namespace {

using testing::HasSubstr;

RunRequest Request(const std::string& change = "steps=100") {
  RunRequest request{ParseJobYaml("{data: clips, output: run, steps: 100}", "/").value()};
  EXPECT_TRUE(SetJobKey(change, "/", request.spec).ok());
  FillRequestDefaults(request.spec);
  return request;
}

EarlierRun Earlier(v1::JobState state, int64_t checkpoint_step) {
  EarlierRun run{.request = Request(), .job = v1::Job()};
  *run.job->mutable_spec() = Request().spec;
  run.job->set_state(state);
  if (checkpoint_step > 0) {
    run.checkpoint.emplace().set_path("/run/newest");
    run.checkpoint->set_step(checkpoint_step);
  }
  return run;
}

// "finished", "same", "afresh", the checkpoint to start from, or the refusal.
std::string Plan(const EarlierRun& run, const RunRequest& request) {
  const absl::StatusOr<Continuation> plan = PlanContinuation(run, request);
  if (!plan.ok()) return std::string(plan.status().message());
  if (plan->finished) return "finished";
  if (plan->same_job) return "same";
  return plan->checkpoint.empty() ? "afresh" : plan->checkpoint;
}

TEST(Continuation, TheSameRequestTakesUpTheSameJob) {
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_PAUSED, 40), Request()), "same");
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_RUNNING, 0), Request()), "same");
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_SUCCEEDED, 100), Request()), "finished");
}

TEST(Continuation, TheFolderIsEnoughToResumeFrom) {
  EarlierRun run = Earlier(v1::JOB_STATE_FAILED, 40);
  EXPECT_EQ(Plan(run, Request()), "/run/newest");
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_PAUSED, 40), Request("output=moved")), "/run/newest");
  run.job.reset();
  run.request.reset();
  EXPECT_EQ(Plan(run, Request()), "/run/newest");
}

TEST(Continuation, LengthAndRanksMayChange) {
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_SUCCEEDED, 100), Request("steps=200")), "/run/newest");
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_PAUSED, 40), Request("parallel.ranks=2")), "/run/newest");
  EXPECT_THAT(Plan(Earlier(v1::JOB_STATE_PAUSED, 40), Request("steps=40")),
              HasSubstr("reached step 40"));
}

TEST(Continuation, ARunWithoutACheckpointStartsAfresh) {
  EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_FAILED, 0), Request("seed=1")), "afresh");
}

std::string Refusal(const RunRequest& request) {
  return std::string(CheckSameRun(Request(), request).message());
}

TEST(SameRun, HowItTrainsMayChange) {
  for (const char* change : {"training.recompute=all", "training.batch_size=4", "attention=dense",
                             "sparsity.dense_above=1", "checkpoint.resume_from=run"}) {
    EXPECT_EQ(Refusal(Request(change)), "") << change;
    EXPECT_EQ(Plan(Earlier(v1::JOB_STATE_FAILED, 40), Request(change)), "/run/newest") << change;
  }
}

TEST(SameRun, WhatItTrainsMayNot) {
  EXPECT_THAT(Refusal(Request("seed=1")), HasSubstr("seed is '0', not '1'"));
  EXPECT_THAT(Refusal(Request("model.heads=3")), HasSubstr("model.heads is absent, not '3'"));
  EXPECT_THAT(Refusal(Request("checkpoint.resume_from=other")), HasSubstr("not '/other'"));
  EXPECT_THAT(Refusal(Request("trigger=ohwx")), HasSubstr("ohwx"));
}

TEST(SameRun, ItsInputsMayChangeOnlyIfThatIsAllowed) {
  RunRequest request = {Request().spec, {{"--frames", "8"}}};
  EXPECT_THAT(Refusal(request), HasSubstr("--frames is absent, not '8'"));
  request.spec.mutable_checkpoint()->set_allow_changed_inputs(true);
  EXPECT_EQ(Refusal(request), "");
}

TEST(RunRequest, ReadsBackAndRefusesANewerFormat) {
  const ScratchFolder folder;
  const auto file = folder / "request.json";
  EXPECT_FALSE(LoadRunRequest(file).value());
  ASSERT_TRUE(SaveRunRequest({Request().spec, {{"--size", "8x8"}}}, file).ok());
  const RunRequest read = *LoadRunRequest(file).value();
  EXPECT_EQ(read.spec.DebugString(), Request().spec.DebugString());
  EXPECT_THAT(read.prepare_options, testing::ElementsAre(testing::Pair("--size", "8x8")));
  ASSERT_TRUE(
      WriteFileAtomically(file, R"({"format": "dsv-train-request", "format_version": 2})").ok());
  EXPECT_THAT(std::string(LoadRunRequest(file).status().message()), HasSubstr("version"));
}

}  // namespace
}  // namespace dsv::client
