#include "attention/round_exchanges.h"

#include <algorithm>
#include <vector>

#include "attention/exchange/tail_shards.h"

namespace dsv::attention {
namespace {

template <typename TokensOf>
std::optional<Exchange> MakeExchange(Network& network, const at::Tensor& home, const Round& round,
                                     std::span<const TokenRange> shards,
                                     const TokensOf& tokens_of) {
  std::vector<RowRequest> requests(round.size());
  bool needed = false;
  for (size_t rank = 0; rank < round.size(); ++rank) {
    requests[rank].tokens = tokens_of(round[rank]);
    if (requests[rank].tokens.empty()) continue;
    requests[rank].heads = round[rank].heads;
    needed = true;
  }
  if (!needed) return std::nullopt;
  return Exchange{.route = Route(network, home.size(0), home.size(2), shards, requests)};
}

}  // namespace

RoundExchanges MakeExchanges(Network& network, const TaskRunner& runner, const Schedule& schedule,
                             const Round& round, const at::Tensor& home) {
  const auto all_of = [](int64_t count, bool selective) {
    return [=](const Task& task) -> std::vector<TokenRange> {
      if (task.kind == TaskKind::kIdle || (task.kind == TaskKind::kSelective) != selective)
        return {};
      return {{0, count}};
    };
  };
  RoundExchanges exchanges = {.queries = *MakeExchange(network, home, round, schedule.shards,
                                                       [](const Task& task) { return task.held; }),
                              .all_keys = MakeExchange(network, home, round, schedule.shards,
                                                       all_of(schedule.tokens, false)),
                              .selected_keys = MakeExchange(network, home, round, schedule.shards,
                                                            all_of(schedule.tokens, true))};
  if (exchanges.selected_keys && runner.controller()->options().tail) {
    std::vector<TokenRange> runs(schedule.shards.size());
    const auto runs_of = [&](TokenRange shard) {
      return TailRuns(shard, schedule.grid_tokens, schedule.cell);
    };
    std::ranges::transform(schedule.shards, runs.begin(), runs_of);
    exchanges.tail = MakeExchange(network, home, round, runs,
                                  all_of(runs_of({0, schedule.tokens}).size(), true));
  }
  return exchanges;
}

void DeliverRound(RoundExchanges& exchanges, const at::Tensor& queries,
                  const at::Tensor& keys_and_values) {
  exchanges.queries.Deliver(queries);
  if (exchanges.all_keys) exchanges.all_keys->Deliver(keys_and_values);
  if (exchanges.selected_keys) exchanges.selected_keys->Deliver(keys_and_values);
}

void ReceiveKeys(RoundExchanges& exchanges, const Task& task, TaskInputs& inputs) {
  const at::Tensor all = exchanges.all_keys ? exchanges.all_keys->Receive() : at::Tensor();
  const at::Tensor selected =
      exchanges.selected_keys ? exchanges.selected_keys->Receive() : at::Tensor();
  if (task.kind == TaskKind::kIdle) return;
  const auto halves = (task.kind == TaskKind::kSelective ? selected : all).chunk(2, 3);
  inputs.key = halves[0];
  inputs.value = halves[1];
}

}  // namespace dsv::attention
