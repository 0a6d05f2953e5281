#include "coordinator/jobs/attempt.h"

#include <gtest/gtest.h>

#include <vector>

namespace dsv::coordinator {
namespace {

class AttemptTest : public testing::Test {
 protected:
  static AttemptRecord OnTwoWorkers() {
    AttemptRecord record;
    record.add_ranks()->set_worker_id("a");
    record.add_ranks()->set_worker_id("b");
    return record;
  }

  AttemptRecord record_ = OnTwoWorkers();
  Attempt attempt_{record_};
};

TEST_F(AttemptTest, ALostWorkerIsBlamedRatherThanThePeerThatComplainedFirst) {
  v1::RankExit complaint;
  complaint.mutable_failed()->set_retryable(true);
  complaint.mutable_failed()->set_message("lost contact with another rank");
  attempt_.RecordExit(0, complaint, /*job_steps=*/10);
  std::vector<Attempt::Order> orders;
  attempt_.Advance(absl::UnixEpoch(), orders);
  attempt_.Advance(absl::UnixEpoch() + absl::Seconds(1), orders);
  ASSERT_TRUE(record_.killing());

  attempt_.RecordLoss(1, "went with its worker");
  EXPECT_EQ(record_.fault_message(), "rank 1 on b went with its worker");
}

TEST_F(AttemptTest, LosingAWorkerIsNoFaultOfACancelledAttempt) {
  attempt_.Stop(STOP_REQUEST_CANCEL, "cancelled");
  attempt_.Kill();
  attempt_.RecordLoss(1, "went with its worker");
  EXPECT_EQ(record_.fault(), FAULT_UNSPECIFIED);
}

}  // namespace
}  // namespace dsv::coordinator
