#include "worker/daemon/ranks/trainer_channel.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "absl/strings/str_cat.h"

namespace dsv::daemon {
namespace {

constexpr size_t kMaxVarintBytes = 10;

}  // namespace

void TrainerChannel::Queue(const v1::TrainerCommand& command) {
  google::protobuf::io::StringOutputStream stream(&unsent_);
  google::protobuf::util::SerializeDelimitedToZeroCopyStream(command, &stream);
}

void TrainerChannel::Flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = send(fd(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    unsent_.clear();  // The trainer is gone, but its earlier events can still be read.
  }
}

absl::Status TrainerChannel::Receive(std::vector<v1::TrainerEvent>& events, int max_reads) {
  std::array<char, 64 << 10> buffer;
  for (int reads = 0; reads < max_reads && socket_.valid(); ++reads) {
    const ssize_t count = recv(fd(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count > 0) {
      received_.append(buffer.data(), count);
    } else if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      break;
    } else {
      socket_.Reset();
    }
  }
  absl::Status status = ParseReceived(events);
  if (!status.ok()) {
    socket_.Reset();
    received_.clear();
  }
  return status;
}

absl::Status TrainerChannel::ParseReceived(std::vector<v1::TrainerEvent>& events) {
  size_t used = 0;
  while (used < received_.size()) {
    const auto* const start = reinterpret_cast<const uint8_t*>(received_.data()) + used;
    const size_t available = received_.size() - used;
    google::protobuf::io::CodedInputStream stream(start, static_cast<int>(available));
    uint64_t length = 0;
    if (!stream.ReadVarint64(&length)) {
      if (available < kMaxVarintBytes) break;
      return absl::DataLossError("it sent something other than a message's length");
    }
    if (length > kMaxEventBytes) {
      return absl::DataLossError(
          absl::StrCat("it sent a message of ", length, " bytes; the limit is ", kMaxEventBytes));
    }
    const size_t header = stream.CurrentPosition();
    if (available < header + length) break;
    v1::TrainerEvent event;
    if (!event.ParseFromArray(start + header, static_cast<int>(length))) {
      return absl::DataLossError("it sent a malformed message");
    }
    events.push_back(std::move(event));
    used += header + length;
  }
  received_.erase(0, used);
  return absl::OkStatus();
}

}  // namespace dsv::daemon
