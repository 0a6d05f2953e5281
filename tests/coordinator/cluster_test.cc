// The cluster under a clock and workers that the test controls, for the moments that real
// processes cannot be made to hit.

#include "coordinator/cluster/cluster.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "common/job/job_spec.h"
#include "common/rpc/protocol.h"
#include "common/system/files.h"
#include "common/system/version.h"
#include "coordinator/api/metrics.h"
#include "coordinator/cluster/control_loop.h"
#include "coordinator/run_folder/run_folder.h"
#include "coordinator/store/job_record.h"
#include "models/presets.h"
#include "tests/support/scratch_folder.h"

namespace dsv::coordinator {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

// The ranks report this number of blocks, which is not that of the spec's model.
constexpr int kBlocks = 7;

struct FakeStream : WorkerStream {
  void Send(v1::CoordinatorMessage message) override {
    if (message.has_start()) starts.push_back(message.start());
    if (message.has_stop()) stops.push_back(message.stop());
    if (message.has_layout()) layouts.push_back(message.layout());
  }
  void Close(const absl::Status& status) override { closed = status; }

  std::vector<v1::StartRank> starts;
  std::vector<v1::StopRank> stops;
  std::vector<v1::PushLayout> layouts;
  absl::Status closed;
};
using Stream = std::shared_ptr<FakeStream>;

Candidate NewCandidate(const ScratchFolder& folder, int ranks, int min_ranks) {
  EXPECT_TRUE(OpenFile(folder / "manifest.json", O_WRONLY | O_CREAT).ok());
  v1::JobSpec spec;
  spec.set_data(folder.path());
  spec.mutable_parallel()->set_ranks(ranks);
  spec.mutable_scheduling()->set_min_ranks(min_ranks);
  Candidate candidate;
  *candidate.record.mutable_job()->mutable_spec() = *CompleteJobSpec(spec);
  *candidate.record.mutable_cpu_model() = *ResolveModel({}, false);
  return candidate;
}

v1::WorkerMessage Hello(const std::string& worker_id, const std::string& incarnation,
                        int slots = 1) {
  v1::WorkerMessage message;
  v1::Registration& registration = *message.mutable_registration();
  registration.set_protocol_version(rpc::kWorkerProtocolVersion);
  registration.set_worker_id(worker_id);
  registration.set_incarnation(incarnation);
  registration.set_release(std::string(Version()));
  registration.set_address(worker_id);
  registration.set_host_name(worker_id);
  while (registration.slots_size() < slots) registration.add_slots()->set_kind(v1::DEVICE_KIND_CPU);
  return message;
}

class ClusterTest : public ::testing::Test {
 protected:
  ClusterTest() { Restart(); }

  // Whatever was not committed is lost.
  void Restart() {
    cluster_.reset();
    store_.reset();
    now_ += absl::Seconds(1);
    store_ = *Store::Open(folder_ / "db");
    cluster_ = std::make_unique<Cluster>(options_, *store_, now_, now_ + wall_offset_);
    folders_.clear();
  }

  void Commit() {
    absl::StatusOr<Cluster::Orders> orders = cluster_->Commit();
    ASSERT_TRUE(orders.ok()) << orders.status();
    for (auto& [stream, message] : *orders) stream->Send(message);
    for (const PlanTask& task : cluster_->TakePlans()) plans_.push_back(task);
    if (frozen_) return;
    const std::vector<FolderTask> tasks = cluster_->TakeFolderTasks();
    for (const FolderTask& task : tasks) {
      cluster_->RecordFolderResult(
          folders_.try_emplace(task.job_id, task.job_id, task.output).first->second.Do(task));
    }
    if (!tasks.empty()) Commit();
  }

  // Only the workers in `alive` send heartbeats meanwhile.
  void Pass(absl::Duration duration, const std::vector<Stream>& alive = {}) {
    v1::WorkerMessage heartbeat;
    heartbeat.mutable_heartbeat();
    for (const absl::Time end = now_ + duration; now_ < end;) {
      now_ += absl::Milliseconds(250);
      cluster_->SetTime(now_, now_ + wall_offset_);
      for (const Stream& stream : alive) cluster_->Receive(stream, heartbeat);
      Commit();
    }
  }

  Stream Attach(v1::WorkerMessage hello, const std::optional<v1::RankId>& held = {}) {
    if (held) *hello.mutable_registration()->add_ranks()->mutable_id() = *held;
    const Stream stream = streams_.emplace_back(std::make_shared<FakeStream>());
    cluster_->Receive(stream, hello);
    Commit();
    return stream;
  }

  void Submit(int ranks = 1, int min_ranks = 1) {
    job_id_ = cluster_->CreateJob(NewCandidate(folder_, ranks, min_ranks), false)->job_id();
    Commit();
  }

  v1::RankId Rank(int attempt, int rank = 0) const {
    return rpc::MakeRankId(job_id_, attempt, rank);
  }

  v1::WorkerMessage Wrap(const v1::RankId& id, v1::RankReport report) {
    *report.mutable_id() = id;
    report.set_sequence(++sequence_);
    v1::WorkerMessage message;
    *message.mutable_reports()->add_reports() = report;
    return message;
  }

  void Report(const Stream& stream, const v1::RankId& id, const v1::RankReport& report) {
    cluster_->Receive(stream, Wrap(id, report));
    Commit();
  }

  static v1::RankReport Port() {
    v1::RankReport report;
    report.set_store_port(1234);
    return report;
  }
  v1::RankReport Started() const {
    v1::RankReport report;
    const layout::AttentionShape shape = {.blocks = kBlocks,
                                          .heads = 3,
                                          .head_dim = 8,
                                          .element_bytes = 4,
                                          .tokens = 64,
                                          .group_size = 32};
    *report.mutable_event()->mutable_started()->mutable_attention() =
        planner::ToProto(shape, job().placements_size(), 1);
    return report;
  }
  static v1::RankReport Step(int step) {
    v1::RankReport report;
    report.mutable_event()->mutable_step()->set_step(step);
    report.mutable_event()->mutable_step()->set_stage(v1::STAGE_DENSE);
    return report;
  }
  v1::RankReport Checkpoint(int attempt) const {
    v1::RankReport report;
    report.mutable_event()->mutable_checkpoint()->set_step(5);
    report.mutable_event()->mutable_checkpoint()->set_path(
        absl::StrCat(job().spec().output(), "/attempts/", attempt, "/checkpoints/step-5"));
    return report;
  }
  static v1::RankReport Exit(bool clean) {
    v1::RankReport report;
    report.mutable_exit()->set_died("died");
    if (clean) report.mutable_exit()->mutable_finished();
    return report;
  }

  JobRecord record() const { return *store_->FindJob(job_id_); }
  v1::Job job() const { return record().job(); }

  ScratchFolder folder_;
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  absl::Duration wall_offset_;
  ClusterOptions options_{folder_ / "runs"};
  std::map<std::string, RunFolder> folders_;
  bool frozen_ = false;  // The jobs' storage.
  std::unique_ptr<Store> store_;
  std::unique_ptr<Cluster> cluster_;
  std::vector<Stream> streams_;
  std::vector<PlanTask> plans_;
  std::string job_id_;
  int64_t sequence_ = 0;
};

TEST_F(ClusterTest, OtherRanksStartOnceRankZeroListens) {
  const Stream a = Attach(Hello("a", "1"));
  const Stream b = Attach(Hello("b", "1"));
  Submit(2);
  ASSERT_THAT(a->starts, SizeIs(1));
  EXPECT_THAT(b->starts, IsEmpty());
  Report(a, Rank(1), Port());
  ASSERT_THAT(b->starts, SizeIs(1));
  EXPECT_EQ(b->starts[0].assignment().store_host(), "a");
  EXPECT_EQ(b->starts[0].assignment().store_port(), 1234);
}

TEST_F(ClusterTest, ADeadWorkerIsNoticedInTwoSecondsAndASilentOneInTen) {
  const Stream dead = Attach(Hello("a", "1"));
  const Stream silent = Attach(Hello("b", "1"));
  cluster_->Disconnect(*dead);
  Pass(absl::Seconds(1));
  EXPECT_EQ(cluster_->totals().lost_workers, 0);
  Pass(absl::Seconds(1));
  EXPECT_EQ(cluster_->totals().lost_workers, 1);
  Pass(absl::Seconds(8));
  EXPECT_EQ(cluster_->totals().lost_workers, 2);
  EXPECT_TRUE(absl::IsAborted(silent->closed));
}

TEST_F(ClusterTest, OrdersLostWithTheCoordinatorAreGivenAgain) {
  Attach(Hello("a", "1"));
  Submit();
  Restart();
  const Stream never_started = Attach(Hello("a", "1"));
  ASSERT_THAT(never_started->starts, SizeIs(1));
  EXPECT_EQ(never_started->starts[0].assignment().attempt(), 1);

  ASSERT_TRUE(cluster_->CancelJob(job_id_).ok());
  Commit();
  Restart();
  const Stream never_stopped = Attach(Hello("a", "1"), Rank(1));
  EXPECT_THAT(never_stopped->starts, IsEmpty());
  EXPECT_THAT(never_stopped->stops, SizeIs(1));
}

TEST_F(ClusterTest, AReportSentTwiceCountsOnceEvenAcrossARestart) {
  const Stream first = Attach(Hello("a", "1"));
  Submit();
  const v1::WorkerMessage stored = Wrap(Rank(1), Step(1));
  const v1::WorkerMessage lost = Wrap(Rank(1), Step(2));
  cluster_->Receive(first, stored);
  Commit();
  cluster_->Receive(first, lost);
  const int64_t events = record().last_event();
  Restart();
  const Stream second = Attach(Hello("a", "1"), Rank(1));
  for (const auto& message : {stored, lost, lost}) cluster_->Receive(second, message);
  Commit();
  EXPECT_EQ(record().last_event(), events + 1);
}

TEST_F(ClusterTest, AReplacedAttemptIsKilledIgnoredAndKeepsItsSlotUntilItExits) {
  Attach(Hello("a", "1"));
  Submit();
  Pass(absl::Seconds(10));
  const Stream back = Attach(Hello("a", "1"), Rank(1));
  ASSERT_THAT(back->stops, SizeIs(1));
  EXPECT_FALSE(back->stops[0].checkpoint());
  Report(back, Rank(1), Checkpoint(1));
  EXPECT_THAT(back->starts, IsEmpty());

  Report(back, Rank(1), Exit(false));
  ASSERT_THAT(back->starts, SizeIs(1));
  Report(back, Rank(1), Checkpoint(2));
  Report(back, Rank(2), Checkpoint(1));
  EXPECT_THAT(job().checkpoints(), IsEmpty());
  Report(back, Rank(2), Checkpoint(2));
  EXPECT_THAT(job().checkpoints(), SizeIs(1));
}

TEST_F(ClusterTest, ASecondDaemonUnderOneIdIsRefusedUntilTheFirstHasGone) {
  const Stream first = Attach(Hello("a", "1"));
  Submit();
  EXPECT_TRUE(absl::IsAlreadyExists(Attach(Hello("a", "2"))->closed));
  cluster_->Disconnect(*first);
  EXPECT_TRUE(Attach(Hello("a", "2"))->closed.ok());
  EXPECT_THAT(job().state_reason(), HasSubstr("the worker restarted"));
}

TEST_F(ClusterTest, ADaemonsSlotsChangeOnlyWhenItRestarts) {
  cluster_->Disconnect(*Attach(Hello("a", "1", /*slots=*/2)));
  EXPECT_TRUE(absl::IsInvalidArgument(Attach(Hello("a", "1"))->closed));
  EXPECT_TRUE(Attach(Hello("a", "2"))->closed.ok());
}

TEST_F(ClusterTest, ARankThatWillNotStopIsKilledAndAtLastGivenUp) {
  const Stream a = Attach(Hello("a", "1"));
  Submit();
  Report(a, Rank(1), Started());
  ASSERT_TRUE(cluster_->SetDrained("a", true).ok());
  Pass(Attempt::kStopTime - absl::Seconds(1), {a});
  ASSERT_THAT(a->stops, SizeIs(1));
  EXPECT_TRUE(a->stops[0].checkpoint());
  ASSERT_TRUE(cluster_->SetDrained("a", false).ok());
  Pass(Attempt::kKillTime + absl::Seconds(5), {a});
  ASSERT_THAT(a->stops, SizeIs(2));
  EXPECT_FALSE(a->stops[1].checkpoint());
  EXPECT_EQ(job().state(), v1::JOB_STATE_QUEUED);
  EXPECT_THAT(a->starts, SizeIs(1));
}

TEST_F(ClusterTest, AnElasticJobGrowsAfterAPause) {
  const Stream a = Attach(Hello("a", "1"));
  Submit(2, 1);
  Report(a, Rank(1), Started());
  const Stream b = Attach(Hello("b", "1"));
  Pass(Job::kGrowthPause - absl::Seconds(1), {a, b});
  EXPECT_THAT(a->stops, IsEmpty());
  Pass(absl::Seconds(2), {a, b});
  ASSERT_THAT(a->stops, SizeIs(1));
  Report(a, Rank(1), Exit(true));
  ASSERT_THAT(a->starts, SizeIs(2));
  EXPECT_EQ(a->starts[0].assignment().spec().parallel().ranks(), 1);
  EXPECT_EQ(a->starts[1].assignment().spec().parallel().ranks(), 2);
  EXPECT_EQ(record().faults(), 0);
}

TEST_F(ClusterTest, ALayoutIsPushedAgainAfterARestartButNotToTheNextAttempt) {
  const Stream a = Attach(Hello("a", "1", 2));
  Submit(2);
  Report(a, Rank(1), Started());
  for (int step = 1; step <= layout::kReplanEverySteps; ++step) Report(a, Rank(1), Step(step));
  ASSERT_THAT(plans_, SizeIs(1));
  const planner::Decision decision{.layout = plans_[0].request.current};
  cluster_->RecordDecision(plans_[0], decision);
  Commit();
  Restart();
  const Stream again = Attach(Hello("a", "1", 2), Rank(1));
  ASSERT_THAT(again->layouts, SizeIs(1));
  EXPECT_EQ(again->layouts[0].layout().version(), 1);
  EXPECT_EQ(again->layouts[0].layout().blocks_size(), kBlocks);

  Report(again, Rank(1), Exit(true));
  ASSERT_EQ(job().attempt(), 2);
  cluster_->RecordDecision(plans_[0], decision);
  Commit();
  EXPECT_THAT(again->layouts, SizeIs(1));
}

TEST_F(ClusterTest, AWorkerOfAnotherReleaseKeepsItsRanksButGetsNoNewOnes) {
  Attach(Hello("a", "1", 2));
  Submit();
  const std::string running = job_id_;
  // The coordinator is upgraded while the job runs.
  Restart();
  v1::WorkerMessage older = Hello("a", "1", 2);
  older.mutable_registration()->clear_release();
  const Stream a = Attach(older, Rank(1));
  v1::WorkerMessage newer = Hello("b", "1");
  newer.mutable_registration()->set_release("99.0.0");
  const Stream b = Attach(newer);

  Submit();
  EXPECT_THAT(a->stops, IsEmpty());
  EXPECT_THAT(a->starts, IsEmpty());
  EXPECT_THAT(b->starts, IsEmpty());
  EXPECT_THAT(job().state_reason(), HasSubstr("2 workers must first be restarted with"));
  EXPECT_THAT(cluster_->SetDrained("a", false)->state_reason(), HasSubstr("before 0.3.0"));

  EXPECT_THAT(Attach(Hello("c", "1"))->starts, SizeIs(1));
  EXPECT_EQ(store_->FindJob(running)->job().attempt(), 1);
}

TEST_F(ClusterTest, NoLayoutIsPlannedIfItIsPinnedOrTheRanksReportNoShape) {
  const Stream a = Attach(Hello("a", "1", 4));
  for (const bool pinned : {true, false}) {
    Candidate candidate = NewCandidate(folder_, 2, 2);
    v1::ParallelSpec& parallel =
        *candidate.record.mutable_job()->mutable_spec()->mutable_parallel();
    if (pinned) parallel.set_layout(v1::LAYOUT_POLICY_ULYSSES);
    job_id_ = cluster_->CreateJob(candidate, false)->job_id();
    Commit();
    v1::RankReport started = Started();
    if (!pinned) started.mutable_event()->mutable_started()->clear_attention();
    Report(a, Rank(1), started);
    for (int step = 1; step <= layout::kReplanEverySteps; ++step) Report(a, Rank(1), Step(step));
    EXPECT_EQ(job().state(), v1::JOB_STATE_RUNNING);
  }
  EXPECT_THAT(plans_, IsEmpty());
}

TEST_F(ClusterTest, JobsAtRestTakeTheirTurnsAndHearOfEveryChange) {
  std::vector<std::string> ids;
  for (int job = 0; job < 4; ++job) {
    Submit(2, 2);
    ids.push_back(job_id_);
  }
  Pass(absl::Seconds(1));
  const Stream a = Attach(Hello("a", "1"));
  EXPECT_THAT(job().state_reason(), HasSubstr("ready workers offer 1"));
  EXPECT_EQ(job().spec().scheduling().device(), v1::DEVICE_KIND_CPU);

  ASSERT_TRUE(cluster_->PauseJob(ids[0]).ok());
  ASSERT_TRUE(cluster_->CancelJob(ids[1]).ok());
  Commit();
  ASSERT_TRUE(cluster_->ResumeJob(ids[0]).ok());  // To the end of the queue.
  Commit();
  const Stream b = Attach(Hello("b", "1", 3));
  std::vector<v1::JobState> states;
  states.reserve(ids.size());
  for (const std::string& id : ids) states.push_back(store_->FindJob(id)->job().state());
  EXPECT_THAT(states, testing::ElementsAre(v1::JOB_STATE_QUEUED, v1::JOB_STATE_CANCELLED,
                                           v1::JOB_STATE_STARTING, v1::JOB_STATE_STARTING));
  EXPECT_THAT(store_->FindJob(ids[0])->job().state_reason(), HasSubstr("jobs that go before it"));
  EXPECT_THAT(cluster_->open_jobs(), SizeIs(3));
}

TEST_F(ClusterTest, SettingTheWallClockMovesNoTimer) {
  const Stream a = Attach(Hello("a", "1"));
  Submit();
  Report(a, Rank(1), Started());
  ASSERT_TRUE(cluster_->PauseJob(job_id_).ok());
  Commit();
  wall_offset_ = absl::Hours(5);
  Pass(absl::Seconds(5), {a});
  ASSERT_THAT(a->stops, SizeIs(1)) << "it still has its ten minutes to checkpoint";
  Report(a, Rank(1), Exit(true));
  ASSERT_TRUE(cluster_->CancelJob(job_id_).ok());
  EXPECT_EQ(job().end_time().seconds(), absl::ToUnixSeconds(now_ + wall_offset_));

  wall_offset_ = -absl::Hours(5);
  Pass(absl::Seconds(9));
  EXPECT_EQ(cluster_->totals().lost_workers, 1);
}

TEST_F(ClusterTest, AJobWhoseFolderFreezesGivesUpItsSlotsAndGoesOnAfterTheThaw) {
  const Stream a = Attach(Hello("a", "1"));
  frozen_ = true;
  Submit();
  Pass(JobStorage::kPatience + absl::Seconds(1), {a});
  EXPECT_THAT(job().state_reason(), HasSubstr("waiting for storage"));
  EXPECT_TRUE(cluster_->membership().members().at("a").slots[0].free());
  EXPECT_THAT(a->starts, IsEmpty());
  frozen_ = false;
  Pass(absl::Seconds(2), {a});
  EXPECT_THAT(a->starts, SizeIs(1));
  EXPECT_EQ(job().storage_trouble(), "");
  EXPECT_EQ(record().faults(), 0);
}

TEST_F(ClusterTest, RanksThatWouldStartAgainBesideCheckpointsAreStopped) {
  const Stream a = Attach(Hello("a", "1"));
  Submit();
  Report(a, Rank(1), Started());
  Report(a, Rank(1), Step(1));
  ASSERT_TRUE(CreateFolders(Checkpoint(1).event().checkpoint().path()).ok());
  Report(a, Rank(1), Exit(false));
  Pass(absl::Seconds(1), {a});
  ASSERT_THAT(a->starts, SizeIs(2));
  EXPECT_THAT(a->starts[1].assignment().checkpoints(), SizeIs(1)) << "though it was not reported";
  Report(a, Rank(2), Started());
  Report(a, Rank(2), Exit(false));
  EXPECT_EQ(job().state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(*ReadFile(job().spec().output() + "/metrics.jsonl"), HasSubstr(R"({"step":1,)"));
}

TEST_F(ClusterTest, AWorkerOnLoopbackSharesNoJobWithAnotherMachine) {
  v1::WorkerMessage hello = Hello("a", "1", 2);
  hello.mutable_registration()->set_address("127.0.0.1");
  const Stream hidden = Attach(hello);
  const Stream b = Attach(Hello("b", "1"));
  Submit(3, 3);
  EXPECT_EQ(job().state(), v1::JOB_STATE_QUEUED);
  Submit(2, 2);
  ASSERT_THAT(job().placements(), SizeIs(2));
  for (const int rank : {0, 1}) EXPECT_EQ(job().placements(rank).worker_id(), "a");
}

TEST_F(ClusterTest, AWorkerOfAnotherClusterIsRefusedUntilItIsAdopted) {
  v1::WorkerMessage hello = Hello("a", "1");
  hello.mutable_registration()->set_cluster_id("another");
  const Stream refused = Attach(hello, rpc::MakeRankId("theirs", 1, 0));
  EXPECT_TRUE(absl::IsFailedPrecondition(refused->closed));
  EXPECT_THAT(refused->stops, IsEmpty());
  options_.adopt_workers = true;
  Restart();
  const Stream adopted = Attach(hello, rpc::MakeRankId("theirs", 1, 0));
  ASSERT_THAT(adopted->stops, SizeIs(1));
  EXPECT_TRUE(adopted->stops[0].checkpoint());
}

TEST_F(ClusterTest, AnAttemptThatTheFirstReleaseLeftRunningIsRestarted) {
  Submit();
  Attach(Hello("a", "1"));
  JobRecord record = *store_->FindJob(job_id_);
  record.mutable_attempt()->clear_folder_token();
  store_->SaveJob(record);
  ASSERT_TRUE(store_->Commit().ok());
  Restart();
  const Stream upgraded = Attach(Hello("a", "2"));
  ASSERT_THAT(upgraded->starts, SizeIs(1));
  EXPECT_EQ(upgraded->starts[0].assignment().attempt(), 2);
  EXPECT_EQ(cluster_->totals().faults, 0);
}

TEST_F(ClusterTest, EndedJobsExpireButOpenOnesAndFoldersStay) {
  options_.keep_ended = absl::Hours(24);
  Restart();
  const Stream a = Attach(Hello("a", "1"));
  Submit();
  const v1::Job ended = job();
  ASSERT_TRUE(cluster_->CancelJob(job_id_).ok());
  Report(a, Rank(1), Exit(false));
  Submit();
  now_ += absl::Hours(23);
  Pass(absl::Seconds(2), {a});
  wall_offset_ = absl::Hours(24 * 365);
  Pass(absl::Seconds(3), {a});
  Restart();
  Pass(absl::Seconds(3));
  wall_offset_ = absl::ZeroDuration();
  Pass(absl::Seconds(1));
  EXPECT_TRUE(store_->FindJob(ended.job_id())) << "a clock that was wrong for a moment expired it";
  now_ += absl::Hours(2);
  Pass(absl::Seconds(2));
  EXPECT_FALSE(store_->FindJob(ended.job_id()));
  EXPECT_TRUE(store_->FindJob(job_id_));
  EXPECT_TRUE(std::filesystem::exists(ended.spec().output() + "/attempts/1"));
}

// Valid messages with bytes changed at random reach every check with values that are nearly right.
TEST_F(ClusterTest, SurvivesDamagedMessages) {
  const google::protobuf::LogSilencer quiet;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  const auto damage = [&](const v1::WorkerMessage& message) {
    std::string bytes = message.SerializeAsString();
    for (int edits = 0; edits < 2; ++edits) bytes[random() % bytes.size()] ^= 1 << random() % 8;
    v1::WorkerMessage damaged;
    return damaged.ParseFromString(bytes) ? damaged : message;
  };
  for (int round = 0; round < 60; ++round) {
    const Stream stream = Attach(damage(Hello("a", absl::StrCat(round), 1 + round % 3)));
    Submit(2, 1);
    Report(stream, Rank(1), Port());
    v1::RankReport snapshot;
    for (int block = 0; block < record().cpu_model().blocks(); ++block) {
      auto& heads = *snapshot.mutable_event()->mutable_sparsity()->add_blocks();
      while (heads.heads_size() < record().cpu_model().heads()) heads.add_heads()->set_density(1);
    }
    const std::vector reports = {Started(), Step(1), snapshot, Checkpoint(1), Port()};
    for (int count = 0; count < 200; ++count) {
      v1::WorkerMessage message = damage(Wrap(Rank(1), reports[random() % reports.size()]));
      for (auto& report : *message.mutable_reports()->mutable_reports()) {
        report.set_sequence(sequence_);
      }
      cluster_->Receive(stream, message);
    }
    for (const PlanTask& task : std::exchange(plans_, {})) {
      cluster_->RecordDecision(task, planner::Plan(task.request));
    }
    ASSERT_TRUE(cluster_->CancelJob(job_id_, /*checkpoint=*/false).ok());
    cluster_->Disconnect(*stream);
    Pass(absl::Seconds(2));
    ASSERT_EQ(job().state(), v1::JOB_STATE_CANCELLED);
  }
  EXPECT_GT(cluster_->totals().refused_reports, 0);
  EXPECT_GT(cluster_->totals().steps, 0);
}

TEST(ControlLoopTest, AChangeIsOnDiskWhenItsCallReturns) {
  const ScratchFolder folder;
  Leader leader({folder / "runs"}, *Store::Open(folder / "db"), *StoreReader::Open(folder / "db"));
  ControlLoop& loop = leader.loop;
  const std::unique_ptr<StoreReader>& reader = leader.reader;
  const Candidate candidate = NewCandidate(folder, 1, 1);
  const auto submit_and_look = [&] {
    for (int count = 0; count < 10; ++count) {
      std::string job_id;
      ASSERT_TRUE(loop.Change([&](Cluster& cluster) {
                        job_id = cluster.CreateJob(candidate, false)->job_id();
                        return absl::OkStatus();
                      })
                      .ok());
      EXPECT_TRUE(reader->GetJob(job_id).ok());
      EXPECT_TRUE(CollectMetrics(&leader).ok());
    }
  };
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) caller = std::jthread(submit_and_look);
  callers.clear();
  EXPECT_EQ(reader->CountJobs()->at(v1::JOB_STATE_QUEUED), 40);

  loop.Stop();
  EXPECT_TRUE(absl::IsUnavailable(loop.Inspect([](Cluster&) { FAIL(); })));
  EXPECT_FALSE(loop.AwaitCommit());
}

}  // namespace
}  // namespace dsv::coordinator
