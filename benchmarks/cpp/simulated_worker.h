#pragma once

#include <grpcpp/client_context.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>

#include "absl/time/time.h"
#include "dsv/v1/worker_service.grpc.pb.h"

namespace dsv {

// A worker with a connection of its own that speaks the real protocol, but runs no trainer. Given a
// job's rank 0, it reports steps and random head statistics as a trainer would.
class SimulatedWorker final
    : public grpc::ClientBidiReactor<v1::WorkerMessage, v1::CoordinatorMessage> {
 public:
  static constexpr int kGpus = 8;
  static constexpr absl::Duration kStepTime = absl::Seconds(2);
  static constexpr int kProfileEverySteps = 5;

  // `on_layout` gets the time from sending statistics to receiving the layout planned from them.
  SimulatedWorker(const std::string& coordinator, int index,
                  std::function<void(absl::Duration)> on_layout);
  ~SimulatedWorker() override;

  // Sends any heartbeat or step report that is due. Returns false if the stream has closed.
  bool Tick(absl::Time now);

 private:
  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnDone(const grpc::Status& status) override;

  // The caller of these four methods must hold `mutex_`.
  void Begin(const v1::RankAssignment& assignment);
  void Step(absl::Time now);
  void Report(v1::RankReport report);
  void Send(v1::WorkerMessage message);

  std::function<void(absl::Duration)> on_layout_;
  std::unique_ptr<v1::WorkerService::Stub> stub_;
  grpc::ClientContext context_;
  v1::CoordinatorMessage received_;

  std::mutex mutex_;
  std::condition_variable finished_;
  std::mt19937 random_;
  std::deque<v1::WorkerMessage> unsent_;
  bool broken_ = false;
  bool done_ = false;
  int64_t sequence_ = 0;
  absl::Duration heartbeat_interval_;
  absl::Time heartbeat_at_ = absl::InfiniteFuture();

  std::optional<v1::RankAssignment> job_;
  int64_t step_ = 0;
  int64_t layout_version_ = 0;
  absl::Time step_at_ = absl::InfiniteFuture();
  absl::Time profiled_at_;
};

}  // namespace dsv
