#include "coordinator/jobs/layout_updater.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "attention/layout/policy.h"
#include "common/rpc/protocol.h"
#include "common/system/log.h"
#include "coordinator/store/job_record.h"
#include "planner/live/layout_protos.h"
#include "planner/sizing/workload.h"

namespace dsv::coordinator {
namespace {

// Takes each speed from the operator's flags, else from the job's measurement, else the default.
layout::Links LinksFor(const v1::Job& job, const layout::Links& given) {
  return given.Or(planner::FromProto(job.training().links()))
      .Or(planner::DefaultLinks(job.spec().scheduling().device()));
}

}  // namespace

LayoutUpdater::LayoutUpdater(JobRecord& record, JobContext& context)
    : record_(record), context_(context) {
  if (!record.attempt().training()) return;
  const std::string& job_id = record.job().job_id();
  snapshot_ = context.store.NewestSnapshot(job_id);
  if (auto stored = context.store.FindLayout(job_id, record.layout_version())) {
    SetLayout(*std::move(stored));
  }
}

void LayoutUpdater::SetLayout(v1::Layout layout) {
  v1::Layout blocks;
  blocks.mutable_blocks()->Swap(layout.mutable_blocks());
  layout_blocks_ = blocks.SerializeAsString();
  layout_ = std::move(layout);
}

v1::Layout LayoutUpdater::WholeLayout() const {
  if (layout_.version() == 0) return StartingLayout(record_);
  v1::Layout layout = layout_;
  layout.MergeFromString(layout_blocks_);
  return layout;
}

std::optional<v1::Layout> LayoutUpdater::PreviousLayout() const {
  const auto first =
      std::ranges::find(recent_steps_, layout_.version(), &v1::StepMetrics::layout_version);
  if (first == recent_steps_.begin() || first == recent_steps_.end()) return std::nullopt;
  const int64_t version = std::prev(first)->layout_version();
  if (version == 0) return StartingLayout(record_);
  return context_.store.FindLayout(record_.job().job_id(), version);
}

void LayoutUpdater::RecordStep(const v1::StepMetrics& step) {
  if (std::ssize(recent_steps_) == layout::kRecentSteps) recent_steps_.erase(recent_steps_.begin());
  recent_steps_.push_back(step);
  if (layout_.version() > 0 && planner::RecordMeasuredEffect(recent_steps_, layout_)) {
    context_.store.SaveLayout(record_.job().job_id(), WholeLayout());
  }
  if (++steps_since_plan_ >= layout::kReplanEverySteps) AskPlanner();
}

void LayoutUpdater::RecordSnapshot(const v1::SparsitySnapshot& snapshot) {
  snapshot_ = snapshot;
  AskPlanner();
}

void LayoutUpdater::AskPlanner() {
  steps_since_plan_ = 0;
  const v1::Job& job = record_.job();
  if (job.spec().parallel().layout() != v1::LAYOUT_POLICY_PLANNED ||
      job.training().attention().ranks() <= 1 || job.state() != v1::JOB_STATE_RUNNING) {
    return;
  }
  ask_again_ = std::exchange(planning_, true);
  if (ask_again_) return;
  planner::PlanRequest request{.training = job.training(),
                               .links = LinksFor(job, context_.links),
                               .snapshot = snapshot_,
                               .current = WholeLayout(),
                               .previous = PreviousLayout(),
                               .recent_steps = recent_steps_};
  for (const RankRecord& rank : record_.attempt().ranks()) {
    request.hosts.push_back(rank.host_name());
  }
  context_.plans.push_back({job.job_id(), job.attempt(), std::move(request)});
}

void LayoutUpdater::RecordDecision(absl::StatusOr<planner::Decision> decision) {
  planning_ = false;
  if (!decision.ok()) {
    if (!std::exchange(warned_, true)) {
      context_.Warn(record_, absl::StrCat("no layout was planned: ", decision.status().message()));
    }
  } else if (decision->layout) {
    record_.set_last_layout(record_.last_layout() + 1);
    record_.set_layout_version(record_.last_layout());
    decision->layout->set_version(record_.last_layout());
    context_.store.SaveLayout(record_.job().job_id(), *decision->layout);
    SetLayout(*std::move(decision->layout));

    const v1::LayoutEffect& effect = layout_.effect();
    v1::JobEvent event;
    v1::LayoutChange& change = *event.mutable_layout_change();
    change.set_version(layout_.version());
    change.set_step(effect.step());
    change.set_imbalance_before(effect.predicted_before().imbalance());
    change.set_imbalance_after(effect.predicted_after().imbalance());
    change.set_attention_seconds_before(effect.predicted_before().attention_seconds());
    change.set_attention_seconds_after(effect.predicted_after().attention_seconds());
    context_.Emit(record_, std::move(event));
    ++context_.totals.layouts;
    LogInfo("layout pushed", {{"job", record_.job().job_id()},
                              {"version", layout_.version()},
                              {"reason", decision->reason}});
    PushIfUnused();
  }
  if (std::exchange(ask_again_, false)) AskPlanner();
}

void LayoutUpdater::PushIfUnused() {
  const v1::Job& job = record_.job();
  if (layout_.version() <= job.last_step().layout_version()) return;
  WorkerOrder& order =
      context_.orders.emplace_back(WorkerOrder{record_.attempt().ranks(0).worker_id()});
  *order.message.mutable_layout()->mutable_id() = rpc::MakeRankId(job.job_id(), job.attempt(), 0);
  *order.message.mutable_layout()->mutable_layout() = WholeLayout();
}

}  // namespace dsv::coordinator
