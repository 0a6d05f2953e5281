#include "worker/daemon/coordinator_link.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <atomic>
#include <chrono>

#include "common/rpc/socket_owner.h"
#include "common/rpc/status.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "dsv/v1/worker_service.grpc.pb.h"

namespace dsv::daemon {
namespace {

using Clock = std::chrono::steady_clock;

constexpr absl::Duration kPollInterval = absl::Milliseconds(100);
constexpr absl::Duration kRetryAfterRefusal = absl::Seconds(1);
constexpr absl::Duration kWelcomeTimeout = absl::Seconds(5);

absl::Status Silence() { return absl::UnavailableError("the coordinator does not answer"); }

}  // namespace

// One gRPC stream. One thread reads it and another writes it; either may block until cancelled.
class CoordinatorLink::Session {
 public:
  Session(CoordinatorLink& link, const std::shared_ptr<grpc::Channel>& channel)
      : link_(link), stub_(v1::WorkerService::NewStub(channel)) {
    reader_ = std::thread([this] {
      status_ = Converse();
      ended_ = true;
    });
  }

  bool ended() const { return ended_; }
  bool silent() const { return Clock::now() > silent_at_.load(); }

  absl::Status End() {
    if (!ended_) context_.TryCancel();
    reader_.join();
    return status_;
  }

 private:
  absl::Status Converse() {
    stream_ = stub_->Attach(&context_);
    v1::WorkerMessage hello;
    *hello.mutable_registration() = link_.identity_;
    link_.supervisor_.Describe(*hello.mutable_registration());
    v1::CoordinatorMessage message;
    if (stream_->Write(hello) && stream_->Read(&message)) {
      if (absl::Status owner = CheckOwner(); !owner.ok()) {
        context_.TryCancel();
        stream_->Finish();
        return owner;
      }
      const v1::Welcome welcome = message.welcome();
      link_.identity_.set_cluster_id(welcome.cluster_id());
      link_.identity_.set_term(welcome.term());
      const auto lease = absl::ToChronoMilliseconds(absl::Seconds(welcome.lease_seconds()));
      link_.SetStatus(absl::OkStatus());
      std::thread writer([&] { Write(absl::Seconds(welcome.heartbeat_seconds())); });
      int64_t acknowledged = 0;
      do {
        silent_at_ = Clock::now() + lease;
        link_.outbox_.Acknowledge(message.acknowledgement().sequence());
        link_.supervisor_.Obey(message);
        // Each message is acknowledged once, in order.
        acknowledged += message.has_acknowledgement();
        if (goodbye_ > 0 && acknowledged >= goodbye_) link_.said_goodbye_ = true;
      } while (stream_->Read(&message));
      reading_ = false;
      writer.join();
    }
    const absl::Status status = rpc::FromGrpcStatus(stream_->Finish());
    return status.ok() ? absl::UnavailableError("the coordinator closed the stream") : status;
  }

  absl::Status CheckOwner() const {
    if (!link_.owner_only_) return absl::OkStatus();
    DSV_ASSIGN_OR_RETURN(const rpc::Endpoint coordinator,
                         rpc::ParseEndpoint(link_.coordinators_[link_.present_].address));
    return rpc::CheckServerIsOurs(coordinator);
  }

  void Write(absl::Duration heartbeat_interval) {
    int64_t sent = 0;
    Clock::time_point heartbeat_at = Clock::now();
    bool said_leaving = false;
    while (reading_) {
      v1::WorkerMessage message;
      if (Clock::now() >= heartbeat_at || said_leaving != link_.supervisor_.leaving()) {
        *message.mutable_heartbeat() = link_.supervisor_.MakeHeartbeat();
        said_leaving = message.heartbeat().leaving();
        heartbeat_at = Clock::now() + absl::ToChronoMilliseconds(heartbeat_interval);
      } else {
        *message.mutable_reports() = link_.outbox_.After(sent, kPollInterval);
        if (message.reports().reports().empty()) continue;
        sent = message.reports().reports().rbegin()->sequence();
      }
      ++written_;
      if (said_leaving && goodbye_ == 0) goodbye_ = written_;
      if (!stream_->Write(message)) return;
    }
  }

  CoordinatorLink& link_;
  std::unique_ptr<v1::WorkerService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;
  std::atomic<Clock::time_point> silent_at_ =
      Clock::now() + absl::ToChronoMilliseconds(kWelcomeTimeout);
  int64_t written_ = 0;
  std::atomic<int64_t> goodbye_ = 0;  // The number of the first message that set `leaving`.
  std::atomic<bool> reading_ = true;
  std::atomic<bool> ended_ = false;
  absl::Status status_;
  std::thread reader_;
};

CoordinatorLink::CoordinatorLink(const rpc::ChannelOptions& channel, bool owner_only,
                                 v1::Registration identity, Supervisor& supervisor, Outbox& outbox)
    : coordinators_(rpc::SplitByAddress(channel)),
      owner_only_(owner_only),
      logged_(coordinators_.size(), absl::UnknownError("")),
      identity_(std::move(identity)),
      supervisor_(supervisor),
      outbox_(outbox),
      thread_([this] { Run(); }) {}

CoordinatorLink::~CoordinatorLink() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  closed_.notify_all();
  thread_.join();
}

absl::Status CoordinatorLink::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void CoordinatorLink::Run() {
  absl::Status ended;
  do {
    ended = RunSession();
    // If a working stream broke, retry the same coordinator before trying the next.
    const bool move_on = !status().ok() || ended == Silence();
    SetStatus(ended);
    if (move_on) present_ = (present_ + 1) % coordinators_.size();
  } while (Pause(absl::IsUnavailable(ended) ? kPollInterval : kRetryAfterRefusal));
}

absl::Status CoordinatorLink::RunSession() {
  // Open a new channel each time, so that a replaced token or certificate takes effect.
  DSV_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> channel,
                       rpc::OpenChannel(coordinators_[present_]));
  Session session(*this, channel);
  bool silent = false;
  while (Pause(kPollInterval) && !session.ended() && !silent) silent = session.silent();
  const absl::Status status = session.End();
  return silent ? Silence() : status;
}

void CoordinatorLink::SetStatus(const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  status_ = status;
  if (std::exchange(logged_[present_], status) == status) return;
  const std::string& address = coordinators_[present_].address;
  if (status.ok()) {
    LogInfo("attached", {{"coordinator", address}, {"worker", identity_.worker_id()}});
  } else {
    LogWarning("not attached", {{"coordinator", address}, {"reason", status.message()}});
  }
}

bool CoordinatorLink::Pause(absl::Duration duration) {
  std::unique_lock lock(mutex_);
  return !closed_.wait_for(lock, absl::ToChronoMilliseconds(duration), [&] { return closing_; });
}

}  // namespace dsv::daemon
