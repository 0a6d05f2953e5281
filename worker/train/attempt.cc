#include "worker/train/attempt.h"

#include <ATen/ATen.h>

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/system/log.h"
#include "planner/live/layout_protos.h"
#include "worker/io/errors.h"
#include "worker/train/checkpointer.h"
#include "worker/train/job_setup.h"
#include "worker/train/trainer.h"
#include "worker/train/training_samples.h"
#include "worker/train/wandb_log.h"

namespace dsv::trainer {
namespace {

constexpr int64_t kMaxSkippedInARow = 10;

class Attempt {
 public:
  Attempt(const v1::RankAssignment& assignment, Mesh& mesh, Channel& channel)
      : mesh_(mesh),
        channel_(channel),
        checkpointer_(assignment, mesh.job, channel,
                      [this](CheckpointWriter& writer) { trainer_->Save(writer); }) {
    Begin(v1::ACTIVITY_LOADING);
    setup_ = SetUpJob(assignment, mesh, [this](const std::string& warning) { Warn(warning); });
    mesh.Divide(MeshShape(job().parallel()));
    if (leader() && !HoldJobData(setup_.data, job().output()).ok()) {
      Warn(
          "the job cannot write a hold, which marks its prepared data as in use; do not run `dsv "
          "prepare --prune` on that data while the job is stopped");
    }
    setup_.model.on_block = [this] { channel_.SendProgress(activity_); };
    if (leader() && !job().wandb().project().empty()) wandb_.emplace(assignment);
    // Encode the prompts before loading the model, since the text encoder needs GPU memory too.
    if (DrawsSamples(job())) {
      samples_.emplace(setup_, assignment.attempt_folder(), mesh,
                       [this](v1::Activity activity) { Begin(activity); });
      Begin(v1::ACTIVITY_LOADING);
    }
    trainer_.emplace(setup_.model, setup_.data, mesh, setup_.checkpoint);
    checkpointer_.StartFrom(step());
  }

  v1::TrainingFinished Run() {
    ReportStart();
    if (step() == 0 && job().validation().every_steps() > 0) Validate(before_training_);
    if (step() == 0 && job().samples().at_start()) DrawSamples();
    if (step() > 0 && samples_)
      samples_->TakeOverUndecoded(step(), trainer_->memory().SpareBytes());
    Requests requests = Agree();
    for (; !requests.stop && step() < job().steps(); requests = Agree()) {
      if (requests.layout) SwitchLayout(*requests.layout);
      channel_.SetStep(step());
      Begin(v1::ACTIVITY_TRAINING);
      StepResult result = trainer_->Step();
      if (step() == 1 && before_training_.has_validation_loss()) {
        result.metrics.set_initial_validation_loss(before_training_.validation_loss());
        result.metrics.set_validation_set(before_training_.validation_set());
      }
      if (IsDue(job().validation().every_steps())) Validate(result.metrics);
      ReportStep(result);
      if (RecordBest(result.metrics) || IsDue(job().checkpoint().every_steps())) {
        checkpointer_.Start();
      }
      if (IsDue(job().samples().every_steps())) DrawSamples();
      ReportSamples();
    }
    if (requests.checkpoint) checkpointer_.Start();
    checkpointer_.Finish();
    if (!requests.stop) AwaitSamples();
    if (leader() && step() == job().steps()) ReleaseJobData(setup_.data, job().output());
    v1::TrainingFinished finished;
    finished.set_step(step());
    finished.set_samples_waiting(samples_ && samples_->decoding());
    return finished;
  }

 private:
  const v1::JobSpec& job() const { return setup_.model.job; }
  int64_t step() const { return trainer_->state().step(); }
  bool leader() const { return mesh_.job.rank() == 0; }

  bool IsDue(int64_t every_steps) const {
    return every_steps > 0 && (step() % every_steps == 0 || step() == job().steps());
  }

  // Returns whether the step has the attempt's lowest validation loss so far. Such a step gets a
  // checkpoint, and the coordinator decides whether that is the run's best.
  bool RecordBest(const v1::StepMetrics& metrics) {
    if (!metrics.has_validation_loss() || !(metrics.validation_loss() < lowest_validation_loss_)) {
      return false;
    }
    lowest_validation_loss_ = metrics.validation_loss();
    return true;
  }

  void Begin(v1::Activity activity) {
    activity_ = activity;
    channel_.SendProgress(activity);
  }

  void Report(const v1::TrainerEvent& event) {
    if (!leader()) return;
    channel_.Send(event);
    if (const auto warning = wandb_ ? wandb_->Add(event) : std::nullopt) Warn(*warning);
  }

  void DrawSamples() {
    // Sampling is slow, so finish the pending checkpoint first: it is unused until it is reported.
    checkpointer_.Finish();
    checkpointer_.AwaitFolder();
    samples_->Generate(trainer_->model(), step(), trainer_->memory().SpareBytes());
  }

  void ReportSamples() {
    if (!samples_) return;
    for (const v1::TrainerEvent& event : samples_->Collect()) {
      event.has_warning() ? Warn(event.warning()) : Report(event);
    }
  }

  // Waits until rank 0's last videos are decoded, or the job is told to stop.
  void AwaitSamples() {
    while (samples_ && !mesh_.job.BroadcastBytes(samples_->decoding() ? "busy" : "", 0).empty()) {
      Begin(v1::ACTIVITY_SAMPLING);
      absl::SleepFor(absl::Milliseconds(100));
      ReportSamples();
      if (Agree().stop) return;
    }
  }

  void Warn(const std::string& warning) {
    if (leader()) channel_.SendWarning(warning);
  }

  // Shares every rank's requests with all ranks, and starts or finishes checkpoints that are due.
  // It communicates on the CPU, so it does not wait for the GPU unless a checkpoint is due.
  Requests Agree() {
    const Requests own = channel_.TakeRequests();
    enum Flag { kStop, kCheckpoint, kLayout, kWriting, kOverdue };
    const at::Tensor flags =
        at::tensor(std::vector<int>{own.stop, own.checkpoint, leader() && own.layout,
                                    checkpointer_.writing(), checkpointer_.overdue()});
    mesh_.job.AllReduce(flags, attention::Reduction::kMax).Wait();
    const auto any = [&](Flag flag) { return flags.const_data_ptr<int>()[flag] != 0; };

    Requests agreed{.stop = any(kStop), .checkpoint = any(kCheckpoint)};
    if (any(kLayout)) {
      agreed.layout.emplace().ParseFromString(
          mesh_.job.BroadcastBytes(leader() ? own.layout->SerializeAsString() : "", 0));
    }
    if (agreed.stop) checkpointer_.LosePatience();
    if (!any(kWriting)) checkpointer_.Finish();
    if (any(kOverdue) && !agreed.stop) checkpointer_.Start();
    return agreed;
  }

  void SwitchLayout(const v1::Layout& layout) {
    const absl::Status status = trainer_->model().SetLayout(layout);
    if (status.ok()) {
      LogInfo("layout applied", {{"version", layout.version()}, {"from_step", step() + 1}});
      return;
    }
    v1::TrainerEvent event;
    event.mutable_layout_refused()->set_version(layout.version());
    event.mutable_layout_refused()->set_reason(std::string(status.message()));
    LogWarning("layout refused", {{"version", layout.version()}, {"reason", status.message()}});
    Report(event);
  }

  void Validate(v1::StepMetrics& metrics) {
    Begin(v1::ACTIVITY_VALIDATING);
    trainer_->Validate(metrics);
  }

  void ReportStart() {
    const RankModel& model = trainer_->model();
    const JobAttention& attention = model.learners()[0]->attention;
    v1::TrainerEvent event;
    v1::TrainingStarted& started = *event.mutable_started();
    started.set_resumed_step(step());
    *started.mutable_model() = job().model();
    started.mutable_changed_settings()->Assign(setup_.changes.begin(), setup_.changes.end());
    started.set_parameters(CountParameters(setup_.model.shape));
    started.set_max_tokens(setup_.model.max_tokens);
    *started.mutable_calibration() = attention.CalibrationMessage();
    if (mesh_.context.size() > 1) *started.mutable_links() = planner::ToProto(attention.links());
    *started.mutable_attention() = model.AttentionMessage(trainer_->memory());
    started.set_kept_row_bytes(started.attention().kept_row_bytes());
    started.set_memory_savings(trainer_->memory().MemorySavings());
    started.set_predicted_peak_bytes(trainer_->memory().PredictedPeakBytes());
    *started.mutable_mesh() = trainer_->memory().parallel();
    LogInfo("training", {{"from_step", step() + 1},
                         {"rank", mesh_.job.rank()},
                         {"ranks", mesh_.job.size()},
                         {"device", mesh_.device.str()},
                         {"precision", c10::toString(model.compute().dtype().toScalarType())},
                         {"parameters", started.parameters()},
                         {"max_tokens", started.max_tokens()}});
    if (mesh_.job.size() > 1) {
      LogInfo(mesh_.device.is_cpu() ? "collectives: gloo" : "collectives: nccl",
              {{"context_ranks", mesh_.context.size()},
               {"tensor_parallel", mesh_.tensor.size()},
               {"weight_shards", mesh_.weights.size()},
               {"accumulate_blocks", started.mesh().accumulate_blocks()}});
    }
    if (const layout::Links& links = attention.links(); started.has_links()) {
      LogInfo("links", {{"intra_node_gbps", links.intra_node_bytes_per_second * 8e-9},
                        {"inter_node_gbps", links.inter_node_bytes_per_second * 8e-9},
                        {"latency_us", links.latency_seconds * 1e6}});
    }
    LogInfo(attention.Describe());
    if (!started.memory_savings().empty()) LogInfo(started.memory_savings());
    Report(event);
  }

  void ReportStep(const StepResult& result) {
    v1::TrainerEvent event;
    *event.mutable_step() = result.metrics;
    checkpointer_.RecordStep(result.metrics);
    Report(event);
    if (result.attention.snapshot) {
      *event.mutable_sparsity() = *result.attention.snapshot;
      Report(event);
    }
    for (const std::string& note : result.attention.notes) {
      if (leader()) LogInfo(note, {{"step", step()}});
    }
    for (const std::string& warning : result.attention.warnings) Warn(warning);
    if (!result.metrics.skipped()) return;

    Warn(absl::StrCat("step ", step(), " was skipped: its loss or gradient is not finite"));
    if (trainer_->state().skipped_in_a_row() >= kMaxSkippedInARow) {
      checkpointer_.Finish();
      throw JobError(absl::StrCat("the loss or gradient was not finite in ", kMaxSkippedInARow,
                                  " steps in a row, up to step ", step(),
                                  "; lower optimizer.learning_rate, or look for NaN in the clips"));
    }
  }

  const Mesh& mesh_;
  Channel& channel_;
  Checkpointer checkpointer_;
  JobSetup setup_;
  std::optional<WandbLog> wandb_;
  std::optional<TrainingSamples> samples_;
  std::optional<Trainer> trainer_;
  v1::StepMetrics before_training_;  // The validation at step 0, reported with step 1.
  double lowest_validation_loss_ = std::numeric_limits<double>::infinity();
  v1::Activity activity_ = v1::ACTIVITY_LOADING;
};

}  // namespace

v1::TrainingFinished RunAttempt(const v1::RankAssignment& assignment, Mesh& mesh,
                                Channel& channel) {
  return Attempt(assignment, mesh, channel).Run();
}

}  // namespace dsv::trainer
