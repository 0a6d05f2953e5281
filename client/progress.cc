#include "client/progress.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "client/format.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"

namespace dsv::client {
namespace {

constexpr int64_t kLinesPerJob = 20;
constexpr int64_t kSecondsPerLine = 30;
constexpr int64_t kLargestWindow = 100;
constexpr int64_t kBarCells = 16;

double Mean(const std::deque<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

void Slide(std::deque<double>& window, size_t size, double value) {
  window.push_back(value);
  if (window.size() > size) window.pop_front();
}

std::string DescribeSettings(v1::JobSpec job, const v1::ModelSpec& resolved) {
  *job.mutable_model() = resolved;
  const int rank = job.lora().rank();
  const std::string lora =
      rank > 0 ? absl::StrCat("LoRA of rank ", rank) : "No LoRA: every weight trains";
  // A recipe's default learning rate and shift are known only to its ranks.
  if (job.has_recipe()) {
    return absl::StrFormat("%s; recipe %s, batch size %d", lora, job.recipe(),
                           job.training().batch_size());
  }
  return absl::StrFormat("%s; peak learning rate %.3g, timestep shift %g, batch size %d", lora,
                         PeakLearningRate(job), job.training().timestep_shift(),
                         job.training().batch_size());
}

// Returns whether the last tenth of training has a dense forward pass and a sparse backward pass.
bool FinishesWithDenseForward(const v1::SparsitySpec& sparsity) {
  const bool default_rule = sparsity.rule() == v1::BUDGET_RULE_UNSPECIFIED
                                ? !sparsity.has_density() && !sparsity.has_tolerance()
                                : sparsity.rule() == v1::BUDGET_RULE_GRADIENT;
  return default_rule && !sparsity.has_dense_finish_steps() && !sparsity.exact_forward() &&
         sparsity.inference() != v1::INFERENCE_SPARSE;
}

}  // namespace

Progress::Progress(std::string job_id, v1::JobSpec spec)
    : job_id_(std::move(job_id)),
      spec_(std::move(spec)),
      total_steps_(std::max<int64_t>(spec_.steps(), 1)),
      steps_per_line_(std::max<int64_t>(total_steps_ / kLinesPerJob, 1)),
      window_(std::min(steps_per_line_, kLargestWindow)) {}

std::vector<std::string> Progress::Add(const v1::JobEvent& event) {
  switch (event.event_case()) {
    case v1::JobEvent::kStep:
      return AddStep(event.step(), event.time().seconds());
    case v1::JobEvent::kStateChange: {
      state_ = event.state_change().state();
      const std::string& reason = event.state_change().reason();
      return {absl::StrCat("Job ", job_id_, " ", StateName(state_), reason.empty() ? "" : ": ",
                           reason.substr(0, reason.find('\n')))};
    }
    case v1::JobEvent::kStarted:
      return AddStart(event.started());
    case v1::JobEvent::kLayoutChange:
      pushed_layouts_[event.layout_change().version()] = event.layout_change();
      return {};
    case v1::JobEvent::kCheckpoint:
      return {absl::StrCat("step ", event.checkpoint().step(), ": checkpoint written")};
    case v1::JobEvent::kSample:
      return {absl::StrCat("step ", event.sample().step(), ": sample ", event.sample().path())};
    case v1::JobEvent::kWarning:
      return {"warning: " + event.warning()};
    default:
      return {};
  }
}

std::vector<std::string> Progress::AddStart(const v1::TrainingStarted& started) {
  last_line_step_ = started.resumed_step();
  std::vector lines = {last_line_step_ > 0 ? absl::StrCat("Resuming after step ", last_line_step_)
                                           : "Training " + DescribeModel(started)};
  for (const v1::SettingChange& change : started.changed_settings()) {
    lines.push_back("Changed " + DescribeChange(change));
  }
  if (started.has_model()) lines.push_back(DescribeSettings(spec_, started.model()));
  if (!started.memory_savings().empty()) lines.push_back(started.memory_savings());
  return lines;
}

std::vector<std::string> Progress::AddStep(const v1::StepMetrics& step, int64_t unix_seconds) {
  std::vector<std::string> lines;
  const auto milestone = [&](const std::string& text) {
    lines.push_back(absl::StrCat("step ", step.step(), ": ", text));
  };
  if (step.has_initial_validation_loss()) {
    lines.push_back(
        absl::StrFormat("step 0: validation loss %.4f", step.initial_validation_loss()));
  }
  const v1::Stage before = std::exchange(stages_[step.expert()], step.stage());
  if (step.stage() == v1::STAGE_SPARSE && before == v1::STAGE_DENSE) {
    const std::string who = step.expert().empty() ? "" : "the " + step.expert() + "-noise expert ";
    milestone(who + "switched to sparse attention");
  }
  if (step.stage() == v1::STAGE_DENSE && last_.stage() == v1::STAGE_SPARSE &&
      step.step() > last_.step()) {
    const int64_t finish = spec_.sparsity().has_dense_finish_steps()
                               ? spec_.sparsity().dense_finish_steps()
                               : total_steps_ / 10;
    milestone(step.step() >= total_steps_ - finish
                  ? "finishing dense, so that the weights suit dense inference"
                  : "running dense, since no head can be both sparse and accurate enough");
  }
  if (step.stage() == v1::STAGE_SPARSE && FinishesWithDenseForward(spec_.sparsity()) &&
      step.step() == total_steps_ - total_steps_ / 10 + 1) {
    milestone("finishing with dense forward passes, so that the weights suit dense inference");
  }
  if (step.layout_version() != last_.layout_version() && step.layout_version() > 0) {
    milestone(DescribeLayoutInUse(step));
  }
  if (step.skipped()) {
    milestone("skipped, since the loss or a gradient was not finite");
  } else {
    Slide(recent_losses_, window_, step.loss());
    if (++losses_seen_ == window_) first_loss_ = Mean(recent_losses_);
  }
  Slide(recent_seconds_, window_, step.step_seconds());
  last_ = step;
  if (step.has_gradient_check()) last_check_ = step.gradient_check();
  if (step.stage() == v1::STAGE_SPARSE) {
    if (step.has_gradient_check()) cosines_.push_back(step.gradient_check().cosine());
    // Each step repeats the last measured error, so record the error only when it changes.
    if (step.has_attention_error() &&
        (errors_.empty() || errors_.back() != step.attention_error())) {
      errors_.push_back(step.attention_error());
    }
    last_sparse_ = step;
  }

  const bool due = step.step() / steps_per_line_ > last_line_step_ / steps_per_line_ ||
                   step.step() == total_steps_ || losses_seen_ == 1 ||
                   unix_seconds >= last_line_unix_seconds_ + kSecondsPerLine;
  if (due) {
    last_line_step_ = step.step();
    last_line_unix_seconds_ = unix_seconds;
    const int digits = static_cast<int>(absl::StrCat(total_steps_).size());
    // A program need not report its learning rate.
    const std::string rate =
        step.learning_rate() > 0 ? absl::StrFormat("  lr %.2e", step.learning_rate()) : "";
    lines.push_back(absl::StrFormat("step %*d/%d  loss %.4f  %-6s  %s%s  %.2f s/step  %s", digits,
                                    step.step(), total_steps_, Mean(recent_losses_),
                                    step.density() < 1 ? "sparse" : "dense", DescribeSparsity(step),
                                    rate, Mean(recent_seconds_), TimeLeft()));
  }
  if (step.has_validation_loss()) {
    milestone(absl::StrFormat("validation loss %.4f", step.validation_loss()));
  }
  return lines;
}

std::string Progress::DescribeLayoutInUse(const v1::StepMetrics& step) {
  std::string text = absl::StrCat("rebalanced layout ", step.layout_version(), " applied");
  if (const auto pushed = pushed_layouts_.extract(step.layout_version())) {
    const v1::LayoutChange& change = pushed.mapped();
    absl::StrAppendFormat(&text, " (predicted: imbalance %.2f -> %.2f, attention %.1f -> %.1f ms)",
                          change.imbalance_before(), change.imbalance_after(),
                          1e3 * change.attention_seconds_before(),
                          1e3 * change.attention_seconds_after());
  }
  return text;
}

std::string Progress::DescribeSparsity(const v1::StepMetrics& step) const {
  std::string text = absl::StrFormat("density %.3f", step.density());
  if (step.density() >= 1) return text;
  if (step.has_attention_error()) {
    absl::StrAppendFormat(&text, "  error %.3f", step.attention_error());
  }
  if (last_check_) absl::StrAppendFormat(&text, "  cosine %.3f", last_check_->cosine());
  return text;
}

std::string Progress::TimeLeft() const {
  const auto steps_left = static_cast<double>(total_steps_ - last_.step());
  return FormatDuration(steps_left * Mean(recent_seconds_)) + " left";
}

std::string Progress::Bar() const {
  if (state_ != v1::JOB_STATE_RUNNING || last_.step() == 0) return "";
  const int64_t filled = std::clamp<int64_t>(kBarCells * last_.step() / total_steps_, 0, kBarCells);
  return absl::StrFormat("[%s%s] %d/%d  loss %.4f  %s  %s", std::string(filled, '#'),
                         std::string(kBarCells - filled, '-'), last_.step(), total_steps_,
                         Mean(recent_losses_), DescribeSparsity(last_), TimeLeft());
}

std::optional<std::string> Progress::LossSummary() const {
  if (losses_seen_ < 2 * window_) return std::nullopt;
  return absl::StrFormat("%.4f -> %.4f (means of the first and last %s)", *first_loss_,
                         Mean(recent_losses_), Plural(static_cast<int64_t>(window_), "step"));
}

std::optional<std::string> Progress::GradientSummary() const {
  if (cosines_.empty()) return std::nullopt;
  std::string text = absl::StrFormat(
      "cosine with dense attention's %.3f on average and %.3f at least, in %s", Mean(cosines_),
      std::ranges::min(cosines_), Plural(std::ssize(cosines_), "check"));
  if (last_check_->has_target_cosine()) {
    absl::StrAppendFormat(&text, "; the target was %.3f", last_check_->target_cosine());
  }
  return text;
}

std::optional<std::string> Progress::SparsitySummary() const {
  if (errors_.empty()) return std::nullopt;
  const double saved = last_.seconds_saved();
  return absl::StrFormat("%s about %s; attention's error was %.3f on average and %.3f at most",
                         saved < 0 ? "cost" : "saved", FormatDuration(std::abs(saved)),
                         Mean(errors_), std::ranges::max(errors_));
}

}  // namespace dsv::client
