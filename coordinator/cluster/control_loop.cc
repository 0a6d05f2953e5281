#include "coordinator/cluster/control_loop.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/rpc/clock.h"

namespace dsv::coordinator {
namespace {

constexpr absl::Duration kLongestCommit = absl::Seconds(10);

}  // namespace

ControlLoop::ControlLoop(const ClusterOptions& options, Store& store)
    : cluster_(options, store, rpc::MonotonicNow(), absl::Now()),
      committed_at_(rpc::MonotonicNow()),
      folder_workers_([this](const FolderResult& result) {
        // Commit at once if the result lists checkpoints. Until that commit, the job's ranks cannot
        // start and clients cannot see the job end.
        Post([result](Cluster& cluster) { cluster.RecordFolderResult(result); },
             result.finding.checkpoints.has_value());
      }),
      thread_([this] { Run(); }) {}

ControlLoop::~ControlLoop() {
  Stop();
  thread_.join();
}

absl::Status ControlLoop::Change(const std::function<absl::Status(Cluster&)>& task) {
  absl::Status result;
  const absl::Status stored = Call({[&](Cluster& cluster) { result = task(cluster); }, true});
  return stored.ok() ? result : stored;
}

bool ControlLoop::AwaitCommit() {
  std::unique_lock lock(mutex_);
  committed_.wait(lock, [&, seen = commits_] { return commits_ != seen || !status_.ok(); });
  return status_.ok();
}

absl::Status ControlLoop::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

absl::Status ControlLoop::readiness() const {
  const std::lock_guard lock(mutex_);
  if (!status_.ok() || rpc::MonotonicNow() - committed_at_ < kLongestCommit) return status_;
  return absl::UnavailableError("the coordinator's database does not answer");
}

void ControlLoop::Stop() {
  const std::lock_guard lock(mutex_);
  status_.Update(absl::UnavailableError("the coordinator is shutting down"));
  has_tasks_.notify_all();
  committed_.notify_all();
}

absl::Status ControlLoop::Call(Task task) {
  task.answer = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> future = task.answer->get_future();
  Add(std::move(task));
  return future.get();
}

void ControlLoop::Add(Task task) {
  const std::lock_guard lock(mutex_);
  if (status_.ok()) {
    tasks_.push_back(std::move(task));
    has_tasks_.notify_one();
  } else if (task.answer != nullptr) {
    task.answer->set_value(status_);
  }
}

void ControlLoop::Run() {
  auto commit_at = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  while (status_.ok()) {
    has_tasks_.wait_until(lock, commit_at, [&] { return !tasks_.empty() || !status_.ok(); });
    std::vector<Task> tasks = std::exchange(tasks_, {});
    lock.unlock();

    cluster_.SetTime(rpc::MonotonicNow(), absl::Now());
    bool commit = false;
    for (const Task& task : tasks) {
      task.run(cluster_);
      commit |= task.commit_now;
      if (task.answer != nullptr && !task.commit_now) task.answer->set_value(absl::OkStatus());
    }
    StartSideWork();
    commit |= std::chrono::steady_clock::now() >= commit_at;
    const absl::Status stored = commit ? Commit() : absl::OkStatus();
    for (const Task& task : tasks) {
      if (task.answer != nullptr && task.commit_now) task.answer->set_value(stored);
    }
    tasks.clear();

    lock.lock();
    if (!commit) continue;
    commit_at = std::chrono::steady_clock::now() + absl::ToChronoMilliseconds(kCommitInterval);
    status_.Update(stored);
    ++commits_;
    committed_at_ = rpc::MonotonicNow();
    committed_.notify_all();
  }
  for (const Task& task : std::exchange(tasks_, {})) {
    if (task.answer != nullptr) task.answer->set_value(status_);
  }
  const absl::Status stopped = status_;
  lock.unlock();
  cluster_.CloseStreams(stopped);
}

absl::Status ControlLoop::Commit() {
  absl::StatusOr<Cluster::Orders> orders = cluster_.Commit();
  if (!orders.ok()) {
    return absl::UnavailableError(
        absl::StrCat("the coordinator cannot store its state: ", orders.status().message()));
  }
  for (auto& [stream, message] : *orders) stream->Send(std::move(message));
  StartSideWork();
  return absl::OkStatus();
}

void ControlLoop::StartSideWork() {
  for (FolderTask& task : cluster_.TakeFolderTasks()) folder_workers_.Add(std::move(task));
  for (PlanTask& plan : cluster_.TakePlans()) {
    planners_.Add([this, task = std::make_shared<PlanTask>(std::move(plan))] {
      absl::StatusOr<planner::Decision> decision = planner::Plan(task->request);
      const bool has_layout = decision.ok() && decision->layout;
      Post([task, decision = std::move(decision)](
               Cluster& cluster) mutable { cluster.RecordDecision(*task, std::move(decision)); },
           has_layout);
    });
  }
}

}  // namespace dsv::coordinator
