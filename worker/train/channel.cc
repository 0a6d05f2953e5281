#include "worker/train/channel.h"

#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <google/protobuf/util/json_util.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>
#include <utility>

#include "common/job/proto_json.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/printable.h"

namespace dsv::trainer {
namespace {

namespace util = google::protobuf::util;

constexpr auto kProgressInterval = std::chrono::milliseconds(250);

std::atomic<bool> terminated = false;

// Exits without running destructors, since the training thread may be blocked in a collective.
[[noreturn]] void Abandon(const std::string& reason) {
  LogError(reason);
  std::_Exit(EXIT_FAILURE);
}

std::string Delimited(const v1::TrainerEvent& event) {
  std::string bytes;
  google::protobuf::io::StringOutputStream stream(&bytes);
  util::SerializeDelimitedToZeroCopyStream(event, &stream);
  return bytes;
}

}  // namespace

Channel& Channel::Open(std::optional<int> fd) {
  std::signal(SIGTERM, [](int) { terminated = true; });
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then fails the write, as a full disk does.
  static Channel& channel = *new Channel(fd);
  std::thread(fd ? &Channel::ReadMessages : &Channel::ReadJsonLines, &channel).detach();
  std::thread(&Channel::SendThinnedProgress, &channel).detach();
  return channel;
}

void Channel::ReadMessages() {
  google::protobuf::io::FileInputStream stream(*fd_);
  for (v1::TrainerCommand command;
       util::ParseDelimitedFromZeroCopyStream(&command, &stream, nullptr); command.Clear()) {
    Handle(command);
  }
  Abandon("the worker daemon closed the channel");
}

void Channel::ReadJsonLines() {
  for (std::string line; std::getline(std::cin, line);) {
    if (line.empty()) continue;
    v1::TrainerCommand command;
    const auto status = util::JsonStringToMessage(line, &command);
    if (!status.ok()) Abandon("a command is not a TrainerCommand: " + status.message().ToString());
    Handle(command);
  }
  const std::lock_guard lock(mutex_);
  if (!assignment_) Abandon("the input ended with no start command");
}

void Channel::Handle(const v1::TrainerCommand& command) {
  const std::lock_guard lock(mutex_);
  if (command.has_start() && !assignment_) {
    assignment_ = command.start();
    assigned_.notify_all();
  } else if (command.has_layout()) {
    if (!requests_.layout || requests_.layout->version() <= command.layout().version()) {
      requests_.layout = command.layout();
    }
  } else if (command.has_stop()) {
    requests_.stop = true;
    requests_.checkpoint |= command.stop().checkpoint();
  }
}

v1::RankAssignment Channel::AwaitAssignment() {
  std::unique_lock lock(mutex_);
  while (!assigned_.wait_for(lock, kProgressInterval, [&] { return assignment_.has_value(); })) {
    if (terminated) Abandon("terminated before any work was assigned");
  }
  return *assignment_;
}

Requests Channel::TakeRequests() {
  const std::lock_guard lock(mutex_);
  if (terminated) requests_.stop = requests_.checkpoint = true;
  return std::exchange(requests_, {});
}

bool Channel::StopIsRequested() {
  const std::lock_guard lock(mutex_);
  return terminated || requests_.stop;
}

void Channel::Send(const v1::TrainerEvent& event) {
  const std::string bytes = fd_ ? Delimited(event) : MessageToJson(event).value() + "\n";
  const std::lock_guard lock(send_mutex_);
  if (ended_) return;
  ended_ = event.has_finished() || event.has_failed();
  if (!WriteAll(fd_.value_or(STDOUT_FILENO), bytes)) Abandon("nothing reads the channel any more");
}

void Channel::SendWarning(const std::string& warning) {
  LogWarning(warning);
  v1::TrainerEvent event;
  event.set_warning(Printable(warning));
  Send(event);
}

void Channel::SendProgress(v1::Activity activity) {
  v1::TrainerEvent event;
  {
    const std::lock_guard lock(mutex_);
    progress_.set_marks(progress_.marks() + 1);
    progress_unsent_ = activity == progress_.activity();
    if (progress_unsent_) return;
    progress_.set_activity(activity);
    *event.mutable_progress() = progress_;
  }
  Send(event);
}

void Channel::SetStep(int64_t step) {
  const std::lock_guard lock(mutex_);
  progress_.set_step(step);
  progress_.set_marks(0);
}

void Channel::SendThinnedProgress() {
  while (true) {
    std::this_thread::sleep_for(kProgressInterval);
    // Send under the lock, so that reports of different activities stay in order.
    const std::lock_guard lock(mutex_);
    if (!std::exchange(progress_unsent_, false)) continue;
    v1::TrainerEvent event;
    *event.mutable_progress() = progress_;
    Send(event);
  }
}

}  // namespace dsv::trainer
