#include <deque>
#include <mutex>

#include "common/rpc/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "dsv/v1/worker_service.grpc.pb.h"

namespace dsv::coordinator {
namespace {

using Reactor = grpc::ServerBidiReactor<v1::WorkerMessage, v1::CoordinatorMessage>;

// A worker that leaves this many messages unread is not reading at all.
constexpr size_t kMaxUnsent = 4096;

// One worker's stream; a thousand of them cost no thread. The next message is read only once the
// loop has dealt with the last, so a worker cannot flood it.
class Stream final : public Reactor, public WorkerStream {
 public:
  // The stream keeps itself alive until gRPC is done with it.
  static Reactor* Open(ControlLoop& loop, const absl::Status& admitted) {
    auto stream = std::make_shared<Stream>(loop);
    stream->self_ = stream;
    if (admitted.ok()) {
      stream->ReadNext();
    } else {
      stream->Close(admitted);
    }
    return stream.get();
  }

  explicit Stream(ControlLoop& loop) : loop_(loop) {}

  void Send(v1::CoordinatorMessage message) override {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    if (unsent_.size() == kMaxUnsent) {
      return CloseLocked(absl::ResourceExhaustedError("the worker reads no messages"));
    }
    unsent_.push_back(std::move(message));
    if (unsent_.size() == 1) StartWrite(&unsent_.front());
  }

  void Close(const absl::Status& status) override {
    const std::lock_guard lock(mutex_);
    CloseLocked(status);
  }

 private:
  void CloseLocked(const absl::Status& status) {
    if (!std::exchange(closed_, true)) Finish(rpc::ToGrpcStatus(status));
  }

  void ReadNext() {
    const std::lock_guard lock(mutex_);
    if (!closed_) StartRead(&received_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Close(absl::OkStatus());
    loop_.Post([self = self_, message = std::move(received_)](Cluster& cluster) {
      cluster.Receive(self, message);
      self->ReadNext();
    });
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    unsent_.pop_front();
    if (!ok) CloseLocked(absl::UnavailableError("the stream broke"));
    if (!closed_ && !unsent_.empty()) StartWrite(&unsent_.front());
  }

  void OnCancel() override { Close(absl::CancelledError()); }

  void OnDone() override {
    const std::shared_ptr<Stream> self = std::move(self_);
    loop_.Post([self](Cluster& cluster) { cluster.Disconnect(*self); });
  }

  ControlLoop& loop_;
  std::shared_ptr<Stream> self_;
  v1::WorkerMessage received_;
  std::mutex mutex_;                           // Guards the next two.
  std::deque<v1::CoordinatorMessage> unsent_;  // The first is being written.
  bool closed_ = false;
};

class WorkerService final : public v1::WorkerService::CallbackService {
 public:
  WorkerService(ControlLoop& loop, const rpc::Tokens& tokens) : loop_(loop), tokens_(tokens) {}

  Reactor* Attach(grpc::CallbackServerContext* call) override {
    return Stream::Open(loop_, Authorize(tokens_, *call, rpc::Role::kWorker));
  }

 private:
  ControlLoop& loop_;
  const rpc::Tokens& tokens_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(ControlLoop& loop, const rpc::Tokens& tokens) {
  return std::make_unique<WorkerService>(loop, tokens);
}

}  // namespace dsv::coordinator
