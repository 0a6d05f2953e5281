#include "attention/execution/exchange_plan.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "attention/exchange/tail_shards.h"

namespace dsv::attention {
namespace {

// This is enough to cache one plan for each transformer block, range of noise levels and clip size,
// assuming a dozen clip sizes. A full cache is emptied, so that unused plans do not accumulate.
constexpr size_t kMostPlans = 2048;

}  // namespace

std::shared_ptr<const ExchangePlan> ExchangePlans::For(Schedule schedule, int64_t batch) {
  if (network_.group().size() == 1) {
    return std::make_shared<ExchangePlan>(ExchangePlan{std::move(schedule)});
  }
  std::tuple key(batch, std::move(schedule));
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  if (plans_.size() == kMostPlans) plans_.clear();
  const auto plan = std::make_shared<ExchangePlan>(Make(std::get<Schedule>(key), batch));
  return plans_[std::move(key)] = plan;
}

ExchangePlan ExchangePlans::Make(const Schedule& schedule, int64_t batch) const {
  const auto route = [&](RouteShape shape, const auto& request_of) {
    shape.batch = batch;
    for (const Round& round : schedule.rounds) {
      std::vector<RowRequest>& requests = shape.requests.emplace_back();
      for (const Task& task : round) requests.push_back(request_of(task));
    }
    return std::make_shared<const UploadedPlan>(network_, shape);
  };
  const bool selective = std::ranges::any_of(schedule.rounds, [](const Round& round) {
    return std::ranges::count(round, TaskKind::kSelective, &Task::kind) > 0;
  });
  const auto keys_of = [](const Task& task) {
    return task.reuses_keys ? RowRequest() : RowRequest{task.key_heads, task.keys};
  };
  const auto selective_keys_of = [&](const Task& task) {
    return task.kind == TaskKind::kSelective ? keys_of(task) : RowRequest();
  };

  ExchangePlan plan = {
      .schedule = schedule,
      .queries = route({.heads = schedule.heads, .shards = schedule.shards},
                       [](const Task& task) { return RowRequest{task.heads, task.received}; }),
      .keys =
          route({.heads = schedule.key_heads, .shards = schedule.shards, .filterable = selective},
                keys_of)};
  if (!selective) return plan;
  plan.features = route({.heads = schedule.heads, .shards = schedule.shards}, selective_keys_of);
  if (!tail_) return plan;

  const auto runs_of = [&](std::vector<TokenRange> ranges) {
    for (TokenRange& range : ranges) range = TailRuns(range, schedule.video, schedule.cell);
    return ranges;
  };
  plan.tail =
      route({.heads = schedule.heads, .shards = runs_of(schedule.shards)}, [&](const Task& task) {
        const RowRequest keys = selective_keys_of(task);
        return RowRequest{keys.heads, mask::Merged(runs_of(keys.tokens))};
      });
  return plan;
}

}  // namespace dsv::attention
