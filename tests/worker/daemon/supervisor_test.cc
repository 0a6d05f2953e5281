// The path from a trainer's bytes to numbered reports.

#include "worker/daemon/supervisor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <random>

#include "common/rpc/protocol.h"
#include "tests/support/mutation.h"
#include "tests/support/scratch_folder.h"

namespace dsv::daemon {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

TEST(OutboxTest, KeepsReportsUntilTheyAreAcknowledgedAndShedsLogsFirst) {
  Outbox outbox(100);
  v1::RankReport log;
  log.set_log(std::string(100, 'x'));
  v1::RankReport step;
  step.mutable_event()->mutable_step();
  for (const v1::RankReport& report : {log, log, step}) outbox.Push(report);
  EXPECT_THAT(outbox.After(0, {}).reports(), SizeIs(2));
  EXPECT_EQ(outbox.After(1, {}).reports(0).sequence(), 3);
  outbox.Acknowledge(1);
  EXPECT_EQ(outbox.After(0, {}).reports(0).sequence(), 3);

  for (int count = 0; count < 100; ++count) outbox.Push(step);
  v1::RankReport checkpoint;
  checkpoint.mutable_event()->mutable_checkpoint();
  outbox.Push(checkpoint);
  EXPECT_LT(outbox.backlog().reports, 50);
  EXPECT_EQ(outbox.backlog().checkpoints, 1);
}

TEST(LogSplitterTest, JoinsPiecesAndOwnsUpToWhatItDrops) {
  LogSplitter log;
  const absl::Time now = absl::UnixEpoch();
  EXPECT_THAT(log.Feed("caf\xc3", now), IsEmpty());
  EXPECT_THAT(log.Feed("\xa9\r\nb\n", now), ElementsAre("café", "b"));
  EXPECT_THAT(log.Feed(std::string(LogSplitter::kBurstLines + 3, '\n'), now),
              SizeIs(LogSplitter::kBurstLines - 2));
  EXPECT_THAT(log.Feed("c\nd", now + absl::Seconds(1)), ElementsAre(HasSubstr("5 lines"), "c"));
  EXPECT_THAT(log.Finish(), ElementsAre("d"));
}

// The events that come out when `bytes` arrive in pieces of random sizes.
absl::StatusOr<std::vector<v1::TrainerEvent>> Receive(std::string_view bytes,
                                                      std::mt19937& random) {
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
  TrainerChannel channel{UniqueFd(ends[0])};
  const UniqueFd trainer(ends[1]);
  std::vector<v1::TrainerEvent> events;
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, 1 + random() % 100);
    WriteAll(trainer.get(), piece);
    bytes.remove_prefix(piece.size());
    if (absl::Status status = channel.Receive(events); !status.ok()) return status;
  }
  return events;
}

TEST(TrainerChannelTest, ReassemblesEventsAndSurvivesDamage) {
  const google::protobuf::LogSilencer quiet;
  v1::TrainerEvent event;
  event.set_warning(std::string(197, '1'));
  const std::string framed = "\xc8\x01" + event.SerializeAsString();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    ASSERT_THAT(*Receive(framed + framed, random), SizeIs(2));
    refused += !Receive(Mutate(framed + framed, random), random).ok();
  }
  EXPECT_GT(refused, 0);
  EXPECT_THAT(Receive("\xff\xff\xff\x7f", random).status().ToString(), HasSubstr("the limit is"));
}

class SupervisorTest : public ::testing::Test {
 protected:
  void Start(const std::string& job_id, const std::string& script, const std::string& data = ".") {
    ASSERT_TRUE(WriteFileAtomically(folder_ / "manifest.json", "").ok());
    v1::CoordinatorMessage message;
    v1::RankAssignment& assignment = *message.mutable_start()->mutable_assignment();
    assignment.set_job_id(job_id);
    assignment.set_ranks(1);
    assignment.set_attempt_folder(folder_ / job_id);
    ASSERT_TRUE(CreateFolder(folder_ / job_id).ok());
    v1::JobSpec& spec = *assignment.mutable_spec();
    spec.set_name(script);
    spec.set_data(folder_ / data);
    spec.set_output(folder_.path());
    spec.set_steps(3);
    spec.mutable_checkpoint()->set_every_steps(100);
    supervisor_.Obey(message);
  }

  v1::RankExit AwaitExit() {
    while (true) {
      const v1::RankReports batch = outbox_.After(seen_, absl::Minutes(2));
      if (batch.reports().empty()) return {};
      seen_ = batch.reports(0).sequence();
      if (batch.reports(0).has_exit()) return batch.reports(0).exit();
    }
  }

  v1::Registration Describe() const {
    v1::Registration registration;
    supervisor_.Describe(registration);
    return registration;
  }

  ScratchFolder folder_;
  Outbox outbox_;
  int64_t seen_ = 0;
  const std::string trainer_ =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("fake_trainer");
  Supervisor supervisor_{{{trainer_, "127.0.0.1"}}, CpuSlots({}, {}), outbox_};
};

TEST_F(SupervisorTest, HoldsARankUntilItsExitIsAcknowledged) {
  Start("a", "");
  EXPECT_EQ(AwaitExit().finished().step(), 3);
  Start("a", "");
  ASSERT_THAT(Describe().ranks(), SizeIs(1));
  EXPECT_TRUE(Describe().ranks(0).exited());
  outbox_.Acknowledge(seen_);
  supervisor_.Obey({});
  EXPECT_THAT(Describe().ranks(), IsEmpty());
}

TEST_F(SupervisorTest, NeverPutsTwoRanksInOneSlot) {
  Start("a", "hold=1");
  Start("b", "");
  EXPECT_EQ(AwaitExit().died(), "could not start: slot 0 is not free");
  supervisor_.Leave();
  EXPECT_EQ(AwaitExit().finished().step(), 1);
  Start("c", "");
  EXPECT_THAT(AwaitExit().died(), HasSubstr("shutting down"));
}

TEST_F(SupervisorTest, KillsARankThatDoesNotListen) {
  Start("a", "fault=sleep");
  v1::CoordinatorMessage kill;
  *kill.mutable_stop()->mutable_id() = rpc::MakeRankId("a", 0, 0);
  supervisor_.Obey(kill);
  EXPECT_THAT(AwaitExit().died(), HasSubstr("the coordinator ended its attempt"));
  EXPECT_EQ(supervisor_.running(), 0);
}

TEST_F(SupervisorTest, SaysWhenStorageIsNotShared) {
  Start("a", "", "missing");
  EXPECT_THAT(AwaitExit().failed().message(), HasSubstr("every worker needs the job's storage"));
}

}  // namespace
}  // namespace dsv::daemon
