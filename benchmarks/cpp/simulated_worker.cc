#include "benchmarks/cpp/simulated_worker.h"

#include <grpcpp/channel.h>

#include <cmath>

#include "absl/time/clock.h"
#include "common/rpc/channel.h"
#include "common/rpc/protocol.h"
#include "common/system/version.h"
#include "planner/live/layout_protos.h"
#include "planner/sizing/devices.h"
#include "planner/sizing/workload.h"

namespace dsv {
namespace {

constexpr int64_t kTokens = 131'072;

void AddGpus(google::protobuf::RepeatedPtrField<v1::Slot>& slots) {
  while (slots.size() < SimulatedWorker::kGpus) {
    v1::Slot& slot = *slots.Add();
    slot.set_kind(v1::DEVICE_KIND_GPU);
    slot.set_device_name("simulated");
    slot.set_memory_bytes(int64_t{80} << 30);
    slot.set_utilization(1);
  }
}

v1::SparsitySnapshot RandomSnapshot(const v1::ModelSpec& model, std::mt19937& random) {
  v1::SparsitySnapshot snapshot;
  snapshot.set_stage(v1::STAGE_SPARSE);
  snapshot.set_tokens(kTokens);
  snapshot.set_group_size(128);
  std::uniform_real_distribution<double> log_density(std::log(0.02), std::log(0.4));
  while (snapshot.blocks_size() < model.blocks()) {
    v1::BlockSparsity& block = *snapshot.add_blocks();
    while (block.heads_size() < model.heads()) {
      v1::HeadSparsity& head = *block.add_heads();
      head.set_density(std::exp(log_density(random)));
      head.set_sparsity(1 - head.density());
      head.set_kept_mass(0.9);
    }
  }
  return snapshot;
}

}  // namespace

SimulatedWorker::SimulatedWorker(const std::string& coordinator, int index,
                                 std::function<void(absl::Duration)> on_layout)
    : on_layout_(std::move(on_layout)),
      stub_(v1::WorkerService::NewStub(*rpc::OpenChannel({.address = coordinator}))),
      random_(index) {
  v1::WorkerMessage hello;
  v1::Registration& registration = *hello.mutable_registration();
  registration.set_protocol_version(rpc::kWorkerProtocolVersion);
  registration.set_worker_id(absl::StrCat("node-", index));
  registration.set_incarnation("1");
  registration.set_release(std::string(Version()));
  registration.set_address(registration.worker_id());
  registration.set_host_name(registration.worker_id());
  AddGpus(*registration.mutable_slots());
  context_.set_wait_for_ready(true);
  stub_->async()->Attach(&context_, this);
  AddHold();  // Writes also start outside gRPC's callbacks.
  Send(hello);
  StartRead(&received_);
  StartCall();
}

SimulatedWorker::~SimulatedWorker() {
  context_.TryCancel();
  RemoveHold();
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return done_; });
}

bool SimulatedWorker::Tick(absl::Time now) {
  const std::lock_guard lock(mutex_);
  if (now >= heartbeat_at_) {
    heartbeat_at_ += heartbeat_interval_;
    v1::WorkerMessage message;
    AddGpus(*message.mutable_heartbeat()->mutable_slots());
    Send(std::move(message));
  }
  if (now >= step_at_) Step(now);
  return !broken_;
}

void SimulatedWorker::OnReadDone(bool ok) {
  const std::lock_guard lock(mutex_);
  broken_ |= !ok;
  if (!ok) return;
  if (received_.has_welcome()) {
    heartbeat_interval_ = absl::Seconds(received_.welcome().heartbeat_seconds());
    heartbeat_at_ =
        absl::Now() + heartbeat_interval_ * std::generate_canonical<double, 32>(random_);
  } else if (received_.has_start() && received_.start().assignment().rank() == 0) {
    Begin(received_.start().assignment());
  } else if (received_.has_layout()) {
    layout_version_ = received_.layout().layout().version();
    on_layout_(absl::Now() - profiled_at_);
  }
  StartRead(&received_);
}

void SimulatedWorker::OnWriteDone(bool ok) {
  const std::lock_guard lock(mutex_);
  broken_ |= !ok;
  unsent_.pop_front();
  if (!broken_ && !unsent_.empty()) StartWrite(&unsent_.front());
}

void SimulatedWorker::OnDone(const grpc::Status& /*status*/) {
  const std::lock_guard lock(mutex_);
  done_ = true;
  finished_.notify_all();
}

void SimulatedWorker::Begin(const v1::RankAssignment& assignment) {
  job_ = assignment;
  v1::RankReport report;
  report.set_store_port(1);
  Report(report);
  v1::TrainingStarted& started = *report.mutable_event()->mutable_started();
  *started.mutable_model() = assignment.spec().model();
  started.set_max_tokens(kTokens);
  const planner::JobSize size = {assignment.spec(), NominalShape(assignment.spec().model()),
                                 kTokens};
  *started.mutable_attention() =
      planner::ToProto(size.attention(), size.group_ranks(), size.passes());
  *started.mutable_calibration() =
      planner::ToProto(planner::Devices().front().AttentionCosts(size.model.head_dim));
  Report(report);
  // A random delay keeps the jobs from all sending their statistics at once.
  step_at_ =
      absl::Now() + kStepTime * kProfileEverySteps * std::generate_canonical<double, 32>(random_);
}

void SimulatedWorker::Step(absl::Time now) {
  step_at_ += kStepTime;
  v1::RankReport report;
  v1::StepMetrics& step = *report.mutable_event()->mutable_step();
  step.set_step(++step_);
  step.set_loss(1.0 / step_);
  step.set_stage(v1::STAGE_SPARSE);
  step.set_density(0.1);
  step.set_layout_version(layout_version_);
  step.set_tokens(kTokens);
  step.set_step_seconds(absl::ToDoubleSeconds(kStepTime));
  step.mutable_rank_attention_seconds()->Resize(job_->ranks(), 1);
  Report(report);
  if (step_ % kProfileEverySteps != 0) return;
  v1::SparsitySnapshot& snapshot = *report.mutable_event()->mutable_sparsity();
  snapshot = RandomSnapshot(job_->spec().model(), random_);
  snapshot.set_step(step_);
  profiled_at_ = now;
  Report(std::move(report));
}

void SimulatedWorker::Report(v1::RankReport report) {
  report.set_sequence(++sequence_);
  *report.mutable_id() = rpc::RankIdOf(*job_);
  v1::WorkerMessage message;
  *message.mutable_reports()->add_reports() = std::move(report);
  Send(std::move(message));
}

void SimulatedWorker::Send(v1::WorkerMessage message) {
  if (broken_) return;
  unsent_.push_back(std::move(message));
  if (unsent_.size() == 1) StartWrite(&unsent_.front());
}

}  // namespace dsv
