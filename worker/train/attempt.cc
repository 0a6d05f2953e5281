#include "worker/train/attempt.h"

#include <ATen/ATen.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/log.h"
#include "worker/io/errors.h"
#include "worker/train/checkpointer.h"
#include "worker/train/job_setup.h"
#include "worker/train/trainer.h"
#include "worker/train/training_samples.h"

namespace dsv::trainer {
namespace {

constexpr int64_t kMaxSkippedInARow = 10;

class Attempt {
 public:
  Attempt(const v1::RankAssignment& assignment, const Ranks& ranks, Channel& channel)
      : ranks_(ranks),
        channel_(channel),
        checkpointer_(assignment, ranks.job, channel,
                      [this](CheckpointWriter& writer) { trainer_->Save(writer); }) {
    Begin("loading");
    setup_ = SetUpJob(assignment, ranks, [this](const std::string& warning) { Warn(warning); });
    // Read-only data cannot be held, but only `dsv prepare --prune` would then endanger it.
    if (leader()) HoldJobData(setup_.data, job().output()).IgnoreError();
    setup_.model.on_block = [this] { channel_.SendProgress(activity_); };
    // Before the model takes the device's memory, since a text encoder may need it.
    if (job().samples().every_steps() > 0) {
      samples_.emplace(setup_, assignment.attempt_folder(), ranks, channel);
    }
    trainer_.emplace(setup_.model, setup_.data, ranks, setup_.checkpoint);
    checkpointer_.StartFrom(step());
  }

  int64_t Run() {
    ReportStart();
    Requests requests = Agree();
    for (; !requests.stop && step() < job().steps(); requests = Agree()) {
      if (requests.layout) SwitchLayout(*requests.layout);
      channel_.SetStep(step());
      Begin("training");
      StepResult result = trainer_->Step();
      if (IsDue(job().validation().every_steps())) Validate(result.metrics);
      ReportStep(result);
      if (IsDue(job().checkpoint().every_steps())) checkpointer_.Start();
      if (IsDue(job().samples().every_steps())) {
        // Sampling is long, and the checkpoint counts only once it is reported.
        checkpointer_.Finish();
        checkpointer_.AwaitFolder();
        Begin("sampling");
        samples_->Generate(trainer_->model(), step());
      }
    }
    if (requests.checkpoint) checkpointer_.Start();
    checkpointer_.Finish();
    if (leader() && step() == job().steps()) ReleaseJobData(setup_.data, job().output());
    return step();
  }

 private:
  const v1::JobSpec& job() const { return setup_.model.job; }
  int64_t step() const { return trainer_->state().step(); }
  bool leader() const { return ranks_.job.rank() == 0; }

  bool IsDue(int64_t every_steps) const {
    return every_steps > 0 && (step() % every_steps == 0 || step() == job().steps());
  }

  void Begin(const std::string& activity) {
    activity_ = activity;
    channel_.SendProgress(activity);
  }

  void Report(const v1::TrainerEvent& event) {
    if (leader()) channel_.Send(event);
  }

  void Warn(const std::string& warning) {
    if (leader()) channel_.SendWarning(warning);
  }

  // What any rank has been asked, on all of them. Host memory only: no device is waited for.
  Requests Agree() {
    const Requests own = channel_.TakeRequests();
    enum Flag { kStop, kCheckpoint, kLayout, kWriting };
    const at::Tensor flags = at::tensor(std::vector<int>{
        own.stop, own.checkpoint, leader() && own.layout, checkpointer_.writing()});
    ranks_.job.AllReduce(flags, attention::Reduction::kMax).Wait();
    const auto any = [&](Flag flag) { return flags.const_data_ptr<int>()[flag] != 0; };

    Requests agreed{.stop = any(kStop), .checkpoint = any(kCheckpoint)};
    if (any(kLayout)) {
      agreed.layout.emplace().ParseFromString(
          ranks_.job.BroadcastBytes(leader() ? own.layout->SerializeAsString() : "", 0));
    }
    if (agreed.stop) checkpointer_.LosePatience();
    if (!any(kWriting)) checkpointer_.Finish();
    return agreed;
  }

  void SwitchLayout(const v1::Layout& layout) {
    const absl::Status status = trainer_->model().attention.SetLayout(layout);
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
    Begin("validating");
    if (const auto loss = trainer_->ValidationLoss()) metrics.set_validation_loss(*loss);
  }

  void ReportStart() {
    const RankModel& model = trainer_->model();
    v1::TrainerEvent event;
    v1::TrainingStarted& started = *event.mutable_started();
    started.set_resumed_step(step());
    *started.mutable_model() = job().model();
    started.set_parameters(CountParameters(setup_.model.shape));
    started.set_max_tokens(setup_.model.max_tokens);
    *started.mutable_calibration() = model.attention.calibration();
    LogInfo("training", {{"from_step", step() + 1},
                         {"rank", ranks_.job.rank()},
                         {"ranks", ranks_.job.size()},
                         {"device", ranks_.device.str()},
                         {"precision", c10::toString(model.compute.dtype().toScalarType())},
                         {"parameters", started.parameters()},
                         {"max_tokens", started.max_tokens()}});
    if (ranks_.job.size() > 1) {
      LogInfo(ranks_.device.is_cpu() ? "collectives: gloo" : "collectives: nccl");
    }
    LogInfo(model.attention.Describe());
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

  const Ranks& ranks_;
  Channel& channel_;
  Checkpointer checkpointer_;
  JobSetup setup_;
  std::optional<TrainingSamples> samples_;
  std::optional<Trainer> trainer_;
  std::string activity_;
};

}  // namespace

int64_t RunAttempt(const v1::RankAssignment& assignment, const Ranks& ranks, Channel& channel) {
  return Attempt(assignment, ranks, channel).Run();
}

}  // namespace dsv::trainer
