#include "common/run/step_journal.h"

#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <unistd.h>

#include <cerrno>

#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace pb = google::protobuf;

constexpr char kFileName[] = "steps.binpb";

}  // namespace

StepJournal::StepJournal(const std::filesystem::path& attempt_folder)
    : file_(attempt_folder / kFileName) {}

void StepJournal::Add(const v1::StepMetrics& step) {
  pb::io::StringOutputStream stream(&unwritten_);
  pb::util::SerializeDelimitedToZeroCopyStream(step, &stream);
}

absl::Status StepJournal::Flush() {
  if (unwritten_.empty()) return absl::OkStatus();
  DSV_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(file_, O_WRONLY | O_CREAT | O_NOFOLLOW));
  if (lseek(file.get(), written_bytes_, SEEK_SET) < 0 || !WriteAll(file.get(), unwritten_) ||
      fsync(file.get()) != 0) {
    return FileError("write", file_);
  }
  if (written_bytes_ == 0) DSV_RETURN_IF_ERROR(SyncPath(file_.parent_path()));
  written_bytes_ += std::ssize(unwritten_);
  unwritten_.clear();
  return absl::OkStatus();
}

absl::Status ReadStepJournal(const std::filesystem::path& attempt_folder,
                             const std::function<void(const v1::StepMetrics&)>& visit) {
  const absl::StatusOr<UniqueFd> file = OpenFile(attempt_folder / kFileName, O_RDONLY);
  if (!file.ok()) return absl::IsNotFound(file.status()) ? absl::OkStatus() : file.status();
  pb::io::FileInputStream stream(file->get());
  for (v1::StepMetrics step; pb::util::ParseDelimitedFromZeroCopyStream(&step, &stream, nullptr);
       step.Clear()) {
    visit(step);
  }
  errno = stream.GetErrno();
  return errno == 0 ? absl::OkStatus() : FileError("read", attempt_folder / kFileName);
}

}  // namespace dsv
