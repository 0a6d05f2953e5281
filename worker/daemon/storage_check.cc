#include "worker/daemon/storage_check.h"

#include <fcntl.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/rpc/clock.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::daemon {
namespace {

constexpr std::chrono::milliseconds kPollInterval(50);
constexpr char kUsedName[] = ".used";

absl::Status Check(const v1::RankAssignment& assignment, StorageCheck check) {
  const std::filesystem::path folder = assignment.attempt_folder();
  DSV_RETURN_IF_ERROR(CheckAttemptFolder(folder, assignment.folder_token()));
  if (const absl::Status inputs = CheckInputsReadable(InputsOf(assignment.spec())); !inputs.ok()) {
    return absl::UnavailableError(
        absl::StrCat(inputs.message(), "; every worker needs the job's storage at that path"));
  }
  if (check == StorageCheck::kRead) return absl::OkStatus();
  if (check == StorageCheck::kWrite) return CheckWritable(folder);
  if (access(folder.c_str(), W_OK) != 0) return FileError("write in", folder);
  if (assignment.rank() != 0) return absl::OkStatus();
  const absl::Status marked = OpenFile(folder / kUsedName, O_WRONLY | O_CREAT | O_EXCL).status();
  return absl::IsAlreadyExists(marked)
             ? absl::AlreadyExistsError(folder.string() + " has been used by an attempt already")
             : marked;
}

}  // namespace

absl::Status CheckStorage(const v1::RankAssignment& assignment, StorageCheck check,
                          absl::Duration patience, const std::function<bool()>& abandoned) {
  std::packaged_task<absl::Status()> task([assignment, check] { return Check(assignment, check); });
  std::future<absl::Status> result = task.get_future();
  std::thread(std::move(task)).detach();
  const absl::Time give_up = rpc::MonotonicNow() + patience;
  while (result.wait_for(kPollInterval) != std::future_status::ready) {
    if (abandoned()) return absl::CancelledError();
    if (rpc::MonotonicNow() < give_up) continue;
    return absl::DeadlineExceededError(
        absl::StrCat("the storage of ", assignment.attempt_folder(), " or of the job's data did ",
                     "not answer within ", absl::FormatDuration(patience)));
  }
  return result.get();
}

}  // namespace dsv::daemon
