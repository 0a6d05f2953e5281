#include "attention/exchange_plan.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "attention/exchange/tail_shards.h"

namespace dsv::attention {
namespace {

// This is enough for every block in each noise band at a dozen clip sizes. A full cache is emptied,
// which also drops the plans of earlier layouts.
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
  using Ranges = std::vector<TokenRange>;
  const auto route = [&](const Ranges& shards, bool filterable, const auto& tokens_of) {
    RouteShape shape = {
        .batch = batch, .heads = heads_, .shards = shards, .filterable = filterable};
    for (const Round& round : schedule.rounds) {
      std::vector<RowRequest>& requests = shape.requests.emplace_back();
      for (const Task& task : round) {
        Ranges tokens = task.kind == TaskKind::kIdle ? Ranges() : tokens_of(task);
        requests.push_back(tokens.empty() ? RowRequest()
                                          : RowRequest{task.heads, std::move(tokens)});
      }
    }
    return std::make_shared<const UploadedPlan>(network_, shape);
  };
  const auto if_selective = [](TokenRange all) {
    return [all](const Task& task) {
      return task.kind == TaskKind::kSelective ? Ranges{all} : Ranges();
    };
  };
  const TokenRange clip = {0, schedule.tokens};
  const bool selective = std::ranges::any_of(schedule.rounds, [](const Round& round) {
    return std::ranges::count(round, TaskKind::kSelective, &Task::kind) > 0;
  });

  ExchangePlan plan = {
      .schedule = schedule,
      .queries = route(schedule.shards, false, [](const Task& task) { return task.held; }),
      .keys = route(schedule.shards, selective, [&](const Task&) { return Ranges{clip}; })};
  if (!selective) return plan;
  plan.features = route(schedule.shards, false, if_selective(clip));
  if (!tail_) return plan;
  const auto runs_of = [&](TokenRange shard) {
    return TailRuns(shard, schedule.grid_tokens, schedule.cell);
  };
  Ranges runs(schedule.shards.size());
  std::ranges::transform(schedule.shards, runs.begin(), runs_of);
  plan.tail = route(runs, false, if_selective(runs_of(clip)));
  return plan;
}

}  // namespace dsv::attention
