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
// Steps beyond this many are left to the journals.
constexpr size_t kMaxWaitingTasks = 20'000;

bool IsStep(const FolderTask& task) { return std::holds_alternative<AddStep>(task.work); }

bool StartsAfresh(const FolderTask& task) {
  return std::holds_alternative<SurveyFolder>(task.work) ||
         std::holds_alternative<CloseFolder>(task.work);
}

}  // namespace

struct FolderWorkers::Shared {
  std::mutex mutex;  // Guards the rest, and every keeper's `tasks` and `working`.
  std::function<void(FolderResult)> report;  // Empty once the keepers are destroyed.
  int threads = 0;
  std::condition_variable thread_ended;
};

struct FolderWorkers::Keeper {
  explicit Keeper(const FolderTask& first) : folder(first.job_id, first.output) {}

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
  std::shared_ptr<Keeper>& entry = folder_workers_[task.job_id];
  if (!entry) entry = std::make_shared<Keeper>(task);
  const std::shared_ptr<Keeper> keeper = entry;
  if (std::holds_alternative<CloseFolder>(task.work)) folder_workers_.erase(task.job_id);

  const std::lock_guard lock(shared_->mutex);
  if (StartsAfresh(task)) keeper->afresh.notify_one();
  if (keeper->tasks.size() >= kMaxWaitingTasks && IsStep(task)) {
    return;
  }
  keeper->tasks.push_back(std::move(task));
  if (std::exchange(keeper->working, true)) return;
  ++shared_->threads;
  std::thread([shared = shared_, keeper] { Work(*shared, *keeper); }).detach();
}

void FolderWorkers::Work(Shared& shared, Keeper& keeper) {
  std::unique_lock lock(shared.mutex);
  while (!keeper.tasks.empty() && shared.report) {
    // On slow storage, steps gather and are then written together.
    for (; keeper.tasks.size() > 1 && IsStep(keeper.tasks[0]) && IsStep(keeper.tasks[1]);
         keeper.tasks.pop_front()) {
      keeper.folder.Defer(std::get<AddStep>(keeper.tasks.front().work));
    }
    const FolderTask& task = keeper.tasks.front();  // Adding to a deque moves nothing.
    lock.unlock();
    FolderResult news = keeper.folder.Do(task);
    lock.lock();
    const bool done = news.status.ok() || StartsAfresh(task);
    if (shared.report) shared.report(std::move(news));
    if (done) {
      keeper.tasks.pop_front();
    } else if (const auto next = std::ranges::find_if(keeper.tasks, StartsAfresh);
               next != keeper.tasks.end()) {
      const auto needless = [](const FolderTask& waiting) {
        return !std::holds_alternative<HoldCheckpoint>(waiting.work);
      };
      keeper.tasks.erase(std::remove_if(keeper.tasks.begin(), next, needless), next);
    } else {
      keeper.afresh.wait_for(lock, kRetryPause);
    }
  }
  keeper.working = false;
  --shared.threads;
  shared.thread_ended.notify_all();
}

}  // namespace dsv::coordinator
