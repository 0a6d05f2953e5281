#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "coordinator/run_folder/folder_task.h"

namespace dsv::coordinator {

// Runs each job's folder tasks in order, on a separate thread per job, so that blocked storage
// delays only the jobs that use it. Call it from one thread.
class FolderWorkers {
 public:
  // `report` is called on those threads, and never after the destructor has returned.
  explicit FolderWorkers(std::function<void(FolderResult)> report);
  // Waits briefly for the running tasks. A thread that is stuck in storage is left behind.
  ~FolderWorkers();

  // A failed task is retried until it succeeds, the folder is surveyed again, or the job ends.
  // Dropping it then is safe, since the ranks' step journals hold all that it would have written.
  void Add(FolderTask task);

 private:
  struct Shared;
  struct Queue;
  static void Work(Shared& shared, Queue& queue);

  std::shared_ptr<Shared> shared_;
  std::map<std::string, std::shared_ptr<Queue>> folder_workers_;
};

}  // namespace dsv::coordinator
