// SelfAttention's methods that begin and end training steps, record the results of gradient checks,
// and save and load the state for checkpoints.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "attention/self_attention_impl.h"

namespace dsv::attention {

void SelfAttention::BeginStep(int64_t step) {
  Impl& self = *impl_;
  self.step = step;
  self.in_step = true;
  self.tally.BeginStep();
  self.step_began = std::chrono::steady_clock::now();
  self.step_tokens = 0;
  self.network.TakeTraffic();
  self.runner.TakeStopwatch();
  if (self.controller) self.controller->BeginStep(step);
}

StepReport SelfAttention::EndStep() {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  self.in_step = false;
  const Traffic traffic = self.network.TakeTraffic();
  // On a single GPU, report the previous step's time, to avoid waiting for the device.
  sparsity::Stopwatch stopwatch = self.runner.TakeStopwatch();
  if (self.all.size() == 1 && !self.options.device.is_cpu()) std::swap(stopwatch, self.last_step);
  StepReport report = {.compute_seconds = stopwatch.Seconds(),
                       .bytes_sent = traffic.bytes,
                       .bytes_between_nodes = traffic.bytes_between_nodes};
  if (!self.controller) return report;

  self.trial_clips = {};
  report.sparse = self.controller->sparse() && self.controller->HasSparseHeads();
  report.density = self.tally.EndStep(self.all, self.network.group().size(), self.options.device);
  report.seconds_saved = self.tally.saved_seconds() / self.all.size();
  for (const at::Tensor& sums : self.controller->StepSums()) self.all.AllReduce(sums).Wait();
  sparsity::StepOutcome outcome = self.controller->EndStep();
  report.predictor_loss = outcome.predictor_loss;
  if (report.sparse) report.error = self.controller->error();
  report.heads_changed = std::exchange(self.state_is_new, false) || outcome.heads_changed;
  if (self.rebalancer) {
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - self.step_began;
    const layout::StepRecord record = {.sparse = report.sparse,
                                       .density = report.density,
                                       .tokens = self.step_tokens,
                                       .seconds = took.count(),
                                       .rank_seconds = {report.compute_seconds}};
    report.rebalanced =
        self.rebalancer->Update({self.step, record, report.heads_changed, Shape(), BandShares()},
                                self.layout, outcome.notes);
  }
  report.notes = std::move(outcome.notes);
  report.warnings = std::move(outcome.warnings);
  if (std::exchange(self.state_predates_checks, false)) {
    report.warnings.emplace_back(
        "this run began under an earlier default, a tolerance of 0.1 in attention's output, and "
        "now uses sparsity.gradient_cosine, a target for the cosine with the dense gradient, "
        "instead. To keep the old rule, set sparsity.tolerance to 0.1");
  }
  return report;
}

bool SelfAttention::CheckIsDue() const { return controller() && controller()->CheckIsDue(); }

std::optional<double> SelfAttention::AddCheck(double cosine) {
  Impl& self = *impl_;
  const at::Tensor clips = at::tensor(self.trial_clips);
  self.all.SumOnHost(clips, self.options.device);
  std::copy_n(clips.const_data_ptr<double>(), self.trial_clips.size(), self.trial_clips.begin());
  self.controller->AddCheck(std::exchange(self.trial_clips, {}), cosine);
  if (self.controller->options().rule != sparsity::BudgetRule::kGradient) return std::nullopt;
  return self.controller->checks().Target();
}

void SelfAttention::RequireExactForward() {
  if (impl_->controller) impl_->controller->RequireExactForward();
}

std::map<std::string, at::Tensor> SelfAttention::State() const {
  if (!impl_->controller) return {};
  sparsity::NamedTensors state = impl_->controller->State();
  state.merge(impl_->tally.State());
  return state;
}

void SelfAttention::LoadState(const std::map<std::string, at::Tensor>& state) {
  const at::NoGradGuard no_gradients;
  sparsity::Controller* controller = impl_->controller.get();
  if (controller == nullptr) return;
  controller->LoadState(state.empty() ? sparsity::Controller(controller->options()).State()
                                      : state);
  impl_->tally.LoadState(state);
  impl_->state_is_new = true;
  impl_->state_predates_checks = !state.empty() &&
                                 state.at("progress").flatten()[0].item<int>() == 1 &&
                                 controller->options().rule == sparsity::BudgetRule::kGradient;
}

}  // namespace dsv::attention
