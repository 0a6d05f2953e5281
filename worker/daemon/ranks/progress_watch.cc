#include "worker/daemon/ranks/progress_watch.h"

#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/system/files.h"

namespace dsv::daemon {
namespace {

constexpr int kPauseMargin = 10;
constexpr int kStepMargin = 4;
// I/O counts as progress above this many bytes. A hung process's background I/O stays below it.
constexpr int64_t kProgressBytes = 1 << 20;
// The first steps wait for data and for peers, so their timing is not typical.
constexpr int kWarmUpReports = 3;
// A process is busy above this fraction of a core. Libraries' background threads use less.
constexpr double kBusyShare = 0.1;
// A longer gap between checks means that the daemon, or the whole machine, was suspended.
constexpr absl::Duration kLongestCheckInterval = absl::Seconds(1);

std::optional<ProcessSample> ReadStat(const std::filesystem::path& folder) {
  const absl::StatusOr<std::string> stat = ReadFile(folder / "stat");
  if (!stat.ok()) return std::nullopt;
  // The process name may contain spaces and parentheses, so parse from the last ')'.
  const std::vector<std::string> fields =
      absl::StrSplit(stat->substr(stat->rfind(')') + 1), ' ', absl::SkipEmpty());
  constexpr size_t kUserTicks = 11;
  int64_t user = 0;
  int64_t system = 0;
  if (fields.size() <= kUserTicks + 1 || !absl::SimpleAtoi(fields[kUserTicks], &user) ||
      !absl::SimpleAtoi(fields[kUserTicks + 1], &system)) {
    return std::nullopt;
  }
  return ProcessSample{fields[0][0], absl::Seconds(user + system) / sysconf(_SC_CLK_TCK)};
}

// `read_bytes` is included because `rchar` misses reads from memory-mapped files.
int64_t ReadBytesMoved(const std::filesystem::path& folder) {
  const std::string text = ReadFile(folder / "io").value_or("");
  int64_t total = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::pair<std::string, std::string> entry = absl::StrSplit(line, ": ");
    const bool counts =
        entry.first == "rchar" || entry.first == "wchar" || entry.first == "read_bytes";
    if (int64_t bytes = 0; counts && absl::SimpleAtoi(entry.second, &bytes)) total += bytes;
  }
  return total;
}

}  // namespace

std::optional<ProcessSample> SampleProcess(pid_t pid) {
  namespace fs = std::filesystem;
  const fs::path folder = absl::StrCat("/proc/", pid);
  std::optional<ProcessSample> sample = ReadStat(folder);
  if (sample) sample->bytes_moved = ReadBytesMoved(folder);
  if (!sample || sample->state != 'S') return sample;
  // The main thread may be asleep only because another is waiting for slow storage.
  std::error_code error;
  for (fs::directory_iterator thread(folder / "task", error); thread != fs::directory_iterator();
       thread.increment(error)) {
    if (ReadStat(thread->path()).value_or(*sample).state == 'D') sample->state = 'D';
  }
  return sample;
}

void ProgressWatch::RecordProgress(v1::Activity activity, int64_t step) {
  if (std::exchange(step_, step) != step) {
    longest_step_ = std::max(longest_step_, std::exchange(step_for_, absl::ZeroDuration()));
    steps_seen_ = std::min(steps_seen_ + 1, kWarmUpReports);
  }
  longest_quiet_ = std::max(longest_quiet_, quiet_for_);
  if (training_) longest_idle_ = std::max(longest_idle_, idle_for_);
  quiet_for_ = idle_for_ = stopped_for_ = absl::ZeroDuration();
  training_ = activity == v1::ACTIVITY_TRAINING;
  if (training_ && training_reports_ < kWarmUpReports) ++training_reports_;
}

ProgressWatch::Health ProgressWatch::Check(absl::Duration elapsed, const ProcessSample& sample) {
  const bool busy = sample.cpu_time - cpu_time_ >= kBusyShare * elapsed;
  cpu_time_ = sample.cpu_time;
  elapsed = std::min(elapsed, kLongestCheckInterval);
  if (sample.bytes_moved - bytes_moved_ >= kProgressBytes) {
    bytes_moved_ = sample.bytes_moved;
    quiet_for_ = idle_for_ = absl::ZeroDuration();
  }
  quiet_for_ += elapsed;
  if (training_) step_for_ += elapsed;
  idle_for_ = sample.state == 'S' && !busy ? idle_for_ + elapsed : absl::ZeroDuration();
  // A process that is throttled with SIGSTOP and SIGCONT still uses its core in between.
  stopped_for_ = sample.state == 'T' && !busy ? stopped_for_ + elapsed : absl::ZeroDuration();

  if (stopped_for_ >= options_.silence) return Health::kFrozen;
  const bool asleep = training_ && training_reports_ == kWarmUpReports &&
                      idle_for_ >= std::max(options_.silence, kPauseMargin * longest_idle_);
  const bool late = quiet_for_ >= std::max(options_.hang, kPauseMargin * longest_quiet_);
  if (asleep || late) return Health::kOverdue;
  const bool slow = training_ && steps_seen_ == kWarmUpReports && sample.state != 'D' &&
                    quiet_for_ >= std::max(options_.silence, kStepMargin * longest_step_);
  return slow ? Health::kSlow : Health::kWell;
}

}  // namespace dsv::daemon
