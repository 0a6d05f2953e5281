#include "coordinator/run_folder/folder_workers.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "coordinator/run_folder/run_folder.h"

namespace dsv::coordinator {
namespace {

constexpr std::chrono::seconds kRetryPause(1);
constexpr std::chrono::seconds kClosingTime(2);
// Beyond this limit, steps are dropped. They are recovered later from the trainers' own step logs.
constexpr size_t kMaxWaitingTasks = 20'000;

bool IsStep(const FolderTask& task) { return std::holds_alternative<AddStep>(task.work); }

bool StartsAfresh(const FolderTask& task) {
  return std::holds_alternative<SurveyFolder>(task.work) ||
         std::holds_alternative<CloseFolder>(task.work);
}

}  // namespace

struct FolderWorkers::Shared {
  std::mutex mutex;  // Guards the fields below, and every queue's `tasks` and `working`.
  std::function<void(FolderResult)> report;  // It is empty after FolderWorkers is destroyed.
  int threads = 0;
  std::condition_variable thread_ended;
};

struct FolderWorkers::Queue {
  explicit Queue(const FolderTask& first) : folder(first.job_id, first.output) {}

  RunFolder folder;
  std::deque<FolderTask> tasks;
  bool working = false;
  std::condition_variable afresh;
};

FolderWorkers::FolderWorkers(std::function<void(FolderResult)> report)
    : shared_(std::make_shared<Shared>()) {
  shared_->report = std::move(report);
}

FolderWorkers::~FolderWorkers() {
  std::unique_lock lock(shared_->mutex);
  shared_->thread_ended.wait_for(lock, kClosingTime, [&] { return shared_->threads == 0; });
  shared_->report = nullptr;
}

void FolderWorkers::Add(FolderTask task) {
  std::shared_ptr<Queue>& entry = folder_workers_[task.job_id];
  if (!entry) entry = std::make_shared<Queue>(task);
  const std::shared_ptr<Queue> queue = entry;
  if (std::holds_alternative<CloseFolder>(task.work)) folder_workers_.erase(task.job_id);

  const std::lock_guard lock(shared_->mutex);
  if (StartsAfresh(task)) queue->afresh.notify_one();
  if (queue->tasks.size() >= kMaxWaitingTasks && IsStep(task)) {
    return;
  }
  queue->tasks.push_back(std::move(task));
  if (std::exchange(queue->working, true)) return;
  ++shared_->threads;
  std::thread([shared = shared_, queue] { Work(*shared, *queue); }).detach();
}

void FolderWorkers::Work(Shared& shared, Queue& queue) {
  std::unique_lock lock(shared.mutex);
  while (!queue.tasks.empty() && shared.report) {
    // If slow storage has let several steps queue up, write them together.
    for (; queue.tasks.size() > 1 && IsStep(queue.tasks[0]) && IsStep(queue.tasks[1]);
         queue.tasks.pop_front()) {
      queue.folder.Defer(std::get<AddStep>(queue.tasks.front().work));
    }
    const FolderTask& task = queue.tasks.front();  // Appending to a deque keeps references valid.
    lock.unlock();
    FolderResult result = queue.folder.Do(task);
    lock.lock();
    const bool done = result.status.ok() || StartsAfresh(task);
    if (shared.report) shared.report(std::move(result));
    if (done) {
      queue.tasks.pop_front();
    } else if (const auto next = std::ranges::find_if(queue.tasks, StartsAfresh);
               next != queue.tasks.end()) {
      const auto needless = [](const FolderTask& waiting) {
        return !std::holds_alternative<HoldCheckpoint>(waiting.work);
      };
      queue.tasks.erase(std::remove_if(queue.tasks.begin(), next, needless), next);
    } else {
      queue.afresh.wait_for(lock, kRetryPause);
    }
  }
  queue.working = false;
  --shared.threads;
  shared.thread_ended.notify_all();
}

}  // namespace dsv::coordinator
