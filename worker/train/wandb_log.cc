#include "worker/train/wandb_log.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/job/proto_json.h"
#include "common/rpc/clock.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::trainer {
namespace {

constexpr size_t kMaxUnsentBytes = 64 << 20;
constexpr absl::Duration kTimeToFinish = absl::Seconds(30);

std::string JsonLine(const google::protobuf::Message& message) {
  const absl::StatusOr<std::string> json = MessageToJson(message, {.zeros = false});
  return json.ok() ? *json + "\n" : "";
}

}  // namespace

WandbLog::WandbLog(const v1::RankAssignment& assignment) : unsent_(JsonLine(assignment)) {
  if (const absl::Status status = Start(assignment); !status.ok()) {
    fault_ = std::string(status.message());
  }
}

absl::Status WandbLog::Start(const v1::RankAssignment& assignment) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return FileError("make a socket pair for", assignment.attempt_folder());
  }
  socket_.Reset(ends[0]);
  const UniqueFd theirs(ends[1]);
  DSV_ASSIGN_OR_RETURN(SpawnOptions command, PythonCommand("dsv.wandb_log", {}));
  command.descriptors = {{STDIN_FILENO, theirs.get()}, {STDOUT_FILENO, STDERR_FILENO}};
  DSV_ASSIGN_OR_RETURN(client_, Subprocess::Spawn(command));
  return absl::OkStatus();
}

WandbLog::~WandbLog() {
  const absl::Time deadline = rpc::MonotonicNow() + kTimeToFinish;
  while (client_ && rpc::MonotonicNow() < deadline) {
    Flush();
    if (unsent_.empty()) socket_.Reset();
    if (client_->WaitFor(absl::Milliseconds(50))) return;
  }
}

void WandbLog::Flush() {
  if (unsent_.empty()) return;
  const ssize_t sent =
      send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, sent);
}

std::optional<std::string> WandbLog::Add(const v1::TrainerEvent& event) {
  if (client_) {
    unsent_ += JsonLine(event);
    Flush();
    if (const std::optional<ExitStatus> exit = client_->Poll()) {
      fault_ = absl::StrCat("its client ", exit->ToString(), "; the log says why");
    } else if (unsent_.size() > kMaxUnsentBytes) {
      fault_ = "its client does not keep up";
    }
  }
  if (!fault_) return std::nullopt;
  client_.reset();
  return "nothing more goes to Weights & Biases: " + *std::exchange(fault_, std::nullopt);
}

}  // namespace dsv::trainer
