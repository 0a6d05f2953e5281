#include <deque>
#include <mutex>

#include "common/rpc/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "dsv/v1/worker_service.grpc.pb.h"

namespace dsv::coordinator {
namespace {

using Reactor = grpc::ServerBidiReactor<v1::WorkerMessage, v1::CoordinatorMessage>;

// If this many messages to a worker are still unsent, we assume that it has stopped reading.
constexpr size_t kMaxUnsent = 4096;

// One worker's stream. It uses gRPC's callback API, so it needs no thread. A message is read only
// after the control loop has handled the previous one, so a worker cannot flood the loop.
class Stream final : public Reactor, public WorkerStream {
 public:
  // The stream keeps itself alive until gRPC is done with it.
  static Reactor* Open(const absl::StatusOr<std::shared_ptr<Leader>>& admitted) {
    auto stream = std::make_shared<Stream>(admitted.value_or(nullptr));
    stream->self_ = stream;
    if (admitted.ok()) {
      stream->ReadNext();
    } else {
      stream->Close(admitted.status());
    }
    return stream.get();
  }

  explicit Stream(const std::shared_ptr<Leader>& leader) : leader_(leader) {}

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
    const std::shared_ptr<Leader> leader = leader_.lock();
    if (!leader) return Close(absl::UnavailableError("this coordinator no longer leads"));
    leader->loop.Post([self = self_, message = std::move(received_)](Cluster& cluster) {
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
    if (const std::shared_ptr<Leader> leader = leader_.lock()) {
      leader->loop.Post([self](Cluster& cluster) { cluster.Disconnect(*self); });
    }
  }

  const std::weak_ptr<Leader> leader_;
  std::shared_ptr<Stream> self_;
  v1::WorkerMessage received_;
  std::mutex mutex_;                           // Guards `unsent_` and `closed_`.
  std::deque<v1::CoordinatorMessage> unsent_;  // gRPC is writing the front message.
  bool closed_ = false;
};

class WorkerService final : public v1::WorkerService::CallbackService {
 public:
  WorkerService(const Leadership& leadership, const rpc::Listener& listener)
      : leadership_(leadership), listener_(listener) {}

  Reactor* Attach(grpc::CallbackServerContext* call) override {
    const absl::Status admitted = Authorize(listener_, *call, rpc::Role::kWorker).status();
    return Stream::Open(admitted.ok() ? leadership_.Get() : admitted);
  }

 private:
  const Leadership& leadership_;
  const rpc::Listener& listener_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(const Leadership& leadership,
                                                const rpc::Listener& listener) {
  return std::make_unique<WorkerService>(leadership, listener);
}

}  // namespace dsv::coordinator
