#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/rpc/task_queue.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/run_folder/folder_workers.h"

namespace dsv::coordinator {

// The only thread that touches the Cluster. It runs the queued tasks, commits them together, and
// only then answers callers and sends orders, so whatever is acknowledged is stored. Planning and
// all work in jobs' folders run on other threads. Thread-safe.
class ControlLoop {
 public:
  // Workers' reports wait at most this long to be committed.
  static constexpr absl::Duration kCommitInterval = absl::Milliseconds(50);

  ControlLoop(const ClusterOptions& options, Store& store);
  ~ControlLoop();

  // Runs `task` soon, and with `commit_now` commits right after it. The task is dropped if the loop
  // has stopped.
  void Post(std::function<void(Cluster&)> task, bool commit_now = false) {
    Add({std::move(task), commit_now});
  }

  // Runs `task` and returns its status once what it changed is on disk.
  absl::Status Change(const std::function<absl::Status(Cluster&)>& task);

  // Runs `task`, which must change nothing, and does not wait for a commit.
  absl::Status Inspect(const std::function<void(Cluster&)>& task) { return Call({task}); }

  // Waits for the next commit. False if the loop has stopped.
  bool AwaitCommit();

  // Not OK once the loop has stopped, by Stop or because the store failed.
  absl::Status status() const;
  // This is like status(), but is also an error while the store does not answer.
  absl::Status readiness() const;
  void Stop();

 private:
  struct Task {
    std::function<void(Cluster&)> run;
    bool commit_now = false;
    std::shared_ptr<std::promise<absl::Status>> answer;  // Null if nobody waits.
  };

  absl::Status Call(Task task);
  void Add(Task task);
  void Run();
  absl::Status Commit();
  void StartSideWork();

  Cluster cluster_;

  mutable std::mutex mutex_;  // Guards the next four members.
  std::vector<Task> tasks_;
  absl::Status status_;
  int64_t commits_ = 0;
  absl::Time committed_at_;
  std::condition_variable has_tasks_;
  std::condition_variable committed_;

  rpc::TaskQueue planners_{2};
  FolderWorkers folder_workers_;
  std::thread thread_;
};

}  // namespace dsv::coordinator
