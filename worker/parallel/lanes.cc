#include "worker/parallel/lanes.h"

#include <algorithm>
#include <vector>

#include "worker/parallel/tail_shards.h"

namespace dsv::parallel {
namespace {

template <typename TokensOf>
std::optional<Lane> MakeLane(Network& network, const at::Tensor& home, const Round& round,
                             std::span<const TokenRange> shards, const TokensOf& tokens_of) {
  std::vector<Claim> claims(round.size());
  bool needed = false;
  for (size_t rank = 0; rank < round.size(); ++rank) {
    claims[rank].tokens = tokens_of(round[rank]);
    if (claims[rank].tokens.empty()) continue;
    claims[rank].heads = round[rank].heads;
    needed = true;
  }
  if (!needed) return std::nullopt;
  return Lane{.route = Route(network, home.size(0), home.size(2), shards, claims)};
}

}  // namespace

RoundLanes MakeLanes(Network& network, const TaskRunner& runner, const Schedule& schedule,
                     const Round& round, const at::Tensor& home) {
  const auto all_of = [](int64_t count, bool selective) {
    return [=](const Task& task) -> std::vector<TokenRange> {
      if (task.kind == TaskKind::kIdle || (task.kind == TaskKind::kSelective) != selective)
        return {};
      return {{0, count}};
    };
  };
  RoundLanes lanes = {
      .queries = *MakeLane(network, home, round, schedule.shards,
                           [](const Task& task) { return task.queries; }),
      .all_keys = MakeLane(network, home, round, schedule.shards, all_of(schedule.tokens, false)),
      .selected_keys =
          MakeLane(network, home, round, schedule.shards, all_of(schedule.tokens, true))};
  if (lanes.selected_keys && runner.controller()->options().tail) {
    std::vector<TokenRange> runs(schedule.shards.size());
    std::ranges::transform(schedule.shards, runs.begin(), TailRuns);
    lanes.tail =
        MakeLane(network, home, round, runs, all_of(TailRuns({0, schedule.tokens}).size(), true));
  }
  return lanes;
}

void DeliverRound(RoundLanes& lanes, const at::Tensor& queries, const at::Tensor& keys_and_values) {
  lanes.queries.Deliver(queries);
  if (lanes.all_keys) lanes.all_keys->Deliver(keys_and_values);
  if (lanes.selected_keys) lanes.selected_keys->Deliver(keys_and_values);
}

void ReceiveKeys(RoundLanes& lanes, const Task& task, TaskInputs& inputs) {
  const at::Tensor all = lanes.all_keys ? lanes.all_keys->Receive() : at::Tensor();
  const at::Tensor selected = lanes.selected_keys ? lanes.selected_keys->Receive() : at::Tensor();
  if (task.kind == TaskKind::kIdle) return;
  const auto halves = (task.kind == TaskKind::kSelective ? selected : all).chunk(2, 3);
  inputs.key = halves[0];
  inputs.value = halves[1];
}

}  // namespace dsv::parallel
