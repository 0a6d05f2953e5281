#include "attention/executor.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <optional>

#include "attention/exchange/tail_shards.h"
#include "attention/round_exchanges.h"
#include "attention/sparsity/key_unions.h"
#include "kernels/selection.h"

namespace dsv::attention {

struct KeptPass {
  Schedule schedule;
  std::vector<TaskState> tasks;   // This rank's, by round.
  std::vector<RowMasks> fetched;  // By round: the rows that selective tasks asked for.
  std::optional<TailShard> tail;  // If they need one.
};

namespace {

// What a rank returns along an exchange in which it requests nothing.
at::Tensor NoRows(const at::Tensor& like) {
  return at::empty({like.size(0), 0, 0, like.size(3)}, like.options());
}

// What travels to the tasks for each query. Ranks that share a cell must put it in one order, so
// its features are computed once, at home.
at::Tensor QueryRows(const TaskRunner& runner, const BlockCall& call, const Schedule& schedule,
                     const at::Tensor& query) {
  if (!schedule.cells_are_shared) return query.contiguous();
  const at::Tensor features = runner.controller()->scorer().QueryFeatures(
      sparsity::HeadSet::Consecutive(call.block, 0, query.size(2)), query.transpose(1, 2));
  return at::cat({query, features.transpose(1, 2)}, 3).contiguous();
}

TaskInputs SplitQueryRows(const Schedule& schedule, const at::Tensor& rows) {
  if (!schedule.cells_are_shared) return {.query = rows};
  return {.query = rows.slice(3, 0, -kernels::kFeatureRank),
          .query_features = rows.slice(3, -kernels::kFeatureRank)};
}

// A byte for each key: its run within its cell, above a bit that asks for its row.
at::Tensor KeyRequests(const kernels::SparsePattern& pattern, const Schedule& schedule) {
  static_assert(kernels::kCell / kernels::kKeyRun <= 128);
  at::Tensor bytes =
      kernels::UnpackSelection(sparsity::UnionOfGroups(pattern.selection), schedule.grid_tokens)
          .to(at::kByte);
  if (pattern.key_places.defined()) {
    bytes += (pattern.key_places.remainder(schedule.cell).floor_divide(kernels::kKeyRun) * 2)
                 .to(at::kByte);
  }
  return at::constant_pad_nd(bytes, {0, schedule.tokens - schedule.grid_tokens}, 1);
}

// Lets selective tasks choose from the keys' features, tells each home which rows they want, and
// narrows the exchanges to those. The queries stay at the tasks.
void RequestSelectedKeys(TaskRunner& runner, const BlockCall& call, int rank,
                         const LocalInputs& home, std::vector<RoundExchanges>& exchanges,
                         KeptPass& kept) {
  const Schedule& schedule = kept.schedule;
  std::vector<size_t> rounds;
  for (size_t round = 0; round < exchanges.size(); ++round) {
    if (exchanges[round].selected_keys) rounds.push_back(round);
  }
  if (rounds.empty()) return;

  at::Tensor features = runner.controller()->scorer().KeyFeatures(
      sparsity::HeadSet::Consecutive(call.block, 0, home.key.size(2)), home.key.transpose(1, 2));
  if (features.defined()) features = features.transpose(1, 2).contiguous();
  for (const size_t round : rounds) {
    exchanges[round].queries.Deliver(home.query);
    if (features.defined()) exchanges[round].selected_keys->Deliver(features);
  }

  const at::TensorOptions bytes = home.key.options().dtype(at::kByte);
  for (const size_t round : rounds) {
    const Task& task = schedule.rounds[round][rank];
    Exchange& queries = exchanges[round].queries;
    Exchange& keys = *exchanges[round].selected_keys;
    const at::Tensor task_features = features.defined() ? keys.Receive() : at::Tensor();
    at::Tensor requests = at::empty({0, 0, 0}, bytes);
    if (task.kind == TaskKind::kSelective) {
      TaskState& state = kept.tasks[round];
      runner.Select(call, task, SplitQueryRows(schedule, queries.route.Receive(*queries.delivery)),
                    task_features, state);
      requests = KeyRequests(*state.attention.pattern, schedule);
    }
    keys.Return({requests.unsqueeze(3)});
  }

  // All tasks of a head had the same features, so they name the same runs.
  const at::Tensor requested =
      at::zeros({home.key.size(0), home.key.size(1), home.key.size(2), 1}, bytes);
  std::vector<at::Tensor> masks;
  std::vector<int64_t> sizes;
  for (const size_t round : rounds) {
    Transfer& request = *exchanges[round].selected_keys->returned;
    exchanges[round].selected_keys->route.CopyHome(request, requested);
    for (const at::Tensor& mask : {request.Wait(), request.sent}) {
      masks.push_back(mask);
      sizes.push_back(mask.size(0));
    }
  }
  if (runner.controller()->options().tail) {
    kept.tail.emplace(schedule.shards[rank], schedule.grid_tokens, schedule.cell,
                      requested.floor_divide(2));
  }
  masks = at::cat(masks).bitwise_and(1).cpu().split_with_sizes(sizes);
  for (size_t i = 0; i < rounds.size(); ++i) {
    kept.fetched[rounds[i]] = {.home = masks[2 * i], .task = masks[2 * i + 1]};
    std::optional<Exchange>& keys = exchanges[rounds[i]].selected_keys;
    keys = Exchange{.route = keys->route.Filter(kept.fetched[rounds[i]])};
  }
}

// The tasks' results for each query, from all rounds.
at::Tensor CollectByQuery(const Schedule& schedule, const at::Tensor& query,
                          std::vector<RoundExchanges>& exchanges) {
  at::Tensor rows = at::empty(query.sizes(), query.options());
  if (schedule.cells_are_shared) rows.zero_();
  for (RoundExchanges& round : exchanges) {
    const Route& route = round.queries.route;
    schedule.cells_are_shared ? route.AddHome(*round.queries.returned, rows)
                              : route.CopyHome(*round.queries.returned, rows);
  }
  return rows;
}

at::Tensor ForwardTogether(Network& network, TaskRunner& runner, const BlockCall& call,
                           const LocalInputs& inputs, KeptPass& kept) {
  const Schedule& schedule = kept.schedule;
  const int rank = network.group.rank();
  const LocalInputs home = {QueryRows(runner, call, schedule, inputs.query), inputs.key,
                            inputs.value};
  std::vector<RoundExchanges> exchanges;
  exchanges.reserve(schedule.rounds.size());
  for (const Round& round : schedule.rounds) {
    exchanges.push_back(MakeExchanges(network, runner, schedule, round, home.query));
  }
  RequestSelectedKeys(runner, call, rank, home, exchanges, kept);

  const at::Tensor keys_and_values = at::cat({home.key, home.value}, 3).contiguous();
  at::Tensor tail;
  for (RoundExchanges& round : exchanges) {
    DeliverRound(round, home.query, keys_and_values);
    if (!round.tail) continue;
    if (!tail.defined()) tail = kept.tail->Shares(keys_and_values);
    round.tail->Deliver(tail);
  }

  for (size_t round = 0; round < exchanges.size(); ++round) {
    const Task& task = schedule.rounds[round][rank];
    TaskState& state = kept.tasks[round];
    TaskInputs rows = SplitQueryRows(schedule, exchanges[round].queries.Receive());
    ReceiveKeys(exchanges[round], task, rows);
    if (exchanges[round].tail) {
      const auto means = exchanges[round].tail->Receive().chunk(2, 3);
      if (task.kind == TaskKind::kSelective) {
        state.attention.pattern->tail_key = means[0];
        state.attention.pattern->tail_value = means[1];
      }
    }
    exchanges[round].queries.Return({task.kind == TaskKind::kIdle
                                         ? NoRows(inputs.query)
                                         : runner.Forward(call, task, rows, state)});
  }

  return CollectByQuery(schedule, inputs.query, exchanges);
}

InputGradients CollectGradients(const KeptPass& kept, const at::Tensor& query,
                                std::vector<RoundExchanges>& exchanges) {
  const Schedule& schedule = kept.schedule;
  const auto pair_shape = [&](int64_t tokens) {
    return std::vector<int64_t>{query.size(0), tokens, query.size(2), 2 * query.size(3)};
  };
  const at::TensorOptions exact = query.options().dtype(at::toOpMathType(query.scalar_type()));
  const at::Tensor of_query = CollectByQuery(schedule, query, exchanges);
  const at::Tensor of_pair = schedule.heads_are_whole
                                 ? at::empty(pair_shape(query.size(1)), query.options())
                                 : at::zeros(pair_shape(query.size(1)), exact);
  at::Tensor of_tail;
  for (RoundExchanges& round : exchanges) {
    if (schedule.heads_are_whole) {
      round.all_keys->route.CopyHome(*round.all_keys->returned, of_pair);
      continue;
    }
    for (std::optional<Exchange>* keys : {&round.all_keys, &round.selected_keys}) {
      if (*keys) (*keys)->route.AddHome(*(*keys)->returned, of_pair);
    }
    if (!round.tail) continue;
    if (!of_tail.defined()) of_tail = at::zeros(pair_shape(kept.tail->runs()), exact);
    round.tail->route.AddHome(*round.tail->returned, of_tail);
  }
  if (of_tail.defined()) kept.tail->AddGradient(of_tail, of_pair);
  const auto halves = of_pair.chunk(2, 3);
  return {of_query, halves[0].to(query.scalar_type()).contiguous(),
          halves[1].to(query.scalar_type()).contiguous()};
}

InputGradients BackwardTogether(Network& network, TaskRunner& runner, const PassRecord& record,
                                const LocalInputs& home, const at::Tensor& output_gradient) {
  const KeptPass& kept = *record.kept;
  const Schedule& schedule = kept.schedule;
  const int rank = network.group.rank();
  std::vector<RoundExchanges> exchanges;
  {
    const at::Tensor by_query =
        at::cat({home.query, record.output, output_gradient}, 3).contiguous();
    const at::Tensor keys_and_values = at::cat({home.key, home.value}, 3).contiguous();
    for (size_t round = 0; round < schedule.rounds.size(); ++round) {
      RoundExchanges& added = exchanges.emplace_back(
          MakeExchanges(network, runner, schedule, schedule.rounds[round], by_query));
      if (added.selected_keys) {
        added.selected_keys->route = added.selected_keys->route.Filter(kept.fetched[round]);
      }
      DeliverRound(added, by_query, keys_and_values);
    }
  }

  const at::Tensor none = NoRows(home.query);
  const kernels::AttentionGradients nothing = {none, none, none, none, none};
  for (size_t index = 0; index < exchanges.size(); ++index) {
    RoundExchanges& round = exchanges[index];
    const Task& task = schedule.rounds[index][rank];
    const auto by_query = round.queries.Receive().chunk(3, 3);
    TaskInputs rows = {.query = by_query[0]};
    ReceiveKeys(round, task, rows);
    const kernels::AttentionGradients gradients =
        task.kind == TaskKind::kIdle
            ? nothing
            : runner.Backward(rows, by_query[1], by_query[2], kept.tasks[index]);
    const bool selective = task.kind == TaskKind::kSelective;
    const kernels::AttentionGradients& of_all = selective ? nothing : gradients;
    const kernels::AttentionGradients& of_selected = selective ? gradients : nothing;
    round.queries.Return({gradients.query});
    if (round.all_keys) round.all_keys->Return({of_all.key, of_all.value});
    if (round.selected_keys) round.selected_keys->Return({of_selected.key, of_selected.value});
    if (round.tail) round.tail->Return({of_selected.tail_key, of_selected.tail_value});
  }
  return CollectGradients(kept, home.query, exchanges);
}

// On one rank a task's heads are consecutive, and its rows are views.
at::Tensor HeadsOf(const Task& task, const at::Tensor& home) {
  return home.narrow(2, task.heads.front(), std::ssize(task.heads)).transpose(1, 2);
}

TaskInputs HeadsOf(const Task& task, const LocalInputs& home) {
  return {HeadsOf(task, home.query), HeadsOf(task, home.key), HeadsOf(task, home.value)};
}

at::Tensor JoinHeads(std::vector<at::Tensor> parts) {
  for (at::Tensor& part : parts) part = part.transpose(1, 2);
  return parts.size() == 1 ? parts[0] : at::cat(parts, 2);
}

at::Tensor ForwardAlone(TaskRunner& runner, const BlockCall& call, const LocalInputs& home,
                        KeptPass& kept) {
  std::vector<at::Tensor> outputs;
  for (size_t round = 0; round < kept.tasks.size(); ++round) {
    const Task& task = kept.schedule.rounds[round][0];
    outputs.push_back(runner.Forward(call, task, HeadsOf(task, home), kept.tasks[round]));
  }
  return JoinHeads(std::move(outputs));
}

InputGradients BackwardAlone(TaskRunner& runner, const PassRecord& record, const LocalInputs& home,
                             const at::Tensor& output_gradient) {
  const KeptPass& kept = *record.kept;
  std::vector<at::Tensor> of_query;
  std::vector<at::Tensor> of_key;
  std::vector<at::Tensor> of_value;
  for (size_t round = 0; round < kept.tasks.size(); ++round) {
    const Task& task = kept.schedule.rounds[round][0];
    const kernels::AttentionGradients gradients =
        runner.Backward(HeadsOf(task, home), HeadsOf(task, record.output),
                        HeadsOf(task, output_gradient), kept.tasks[round]);
    of_query.push_back(gradients.query);
    of_key.push_back(gradients.key);
    of_value.push_back(gradients.value);
  }
  return {JoinHeads(std::move(of_query)), JoinHeads(std::move(of_key)),
          JoinHeads(std::move(of_value))};
}

}  // namespace

PassRecord RunForward(Network& network, TaskRunner& runner, const BlockCall& call,
                      Schedule schedule, const LocalInputs& inputs) {
  auto kept = std::make_shared<KeptPass>();
  kept->tasks.resize(schedule.rounds.size());
  kept->fetched.resize(schedule.rounds.size());
  kept->schedule = std::move(schedule);
  return {.output = network.group.size() == 1
                        ? ForwardAlone(runner, call, inputs, *kept)
                        : ForwardTogether(network, runner, call, inputs, *kept),
          .kept = kept};
}

InputGradients RunBackward(Network& network, TaskRunner& runner, const PassRecord& record,
                           const LocalInputs& inputs, const at::Tensor& output_gradient) {
  return network.group.size() == 1
             ? BackwardAlone(runner, record, inputs, output_gradient)
             : BackwardTogether(network, runner, record, inputs, output_gradient);
}

void RunObservation(Network& network, sparsity::Controller& controller, const BlockCall& call,
                    std::span<const TokenRange> shards, const LocalInputs& inputs) {
  const Sequence& sequence = call.sequence;
  std::vector<at::Tensor> rows = {inputs.query, inputs.key};
  if (controller.profiling()) rows.push_back(inputs.value);
  const auto observe = [&](int64_t first_head) {
    rows.resize(3);
    controller.Observe(call.block, first_head,
                       {rows[0], rows[1], rows[2], sequence.grid, sequence.noise_levels});
  };
  const int ranks = network.group.size();
  if (ranks == 1) {
    for (at::Tensor& each : rows) each = each.narrow(1, 0, sequence.grid.tokens()).transpose(1, 2);
    return observe(0);
  }
  const int64_t heads = inputs.query.size(2);
  const sparsity::HeadSet all = sparsity::HeadSet::Consecutive(call.block, 0, heads);
  std::vector<RowRequest> requests;
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t first = rank * heads / ranks;
    requests.push_back({std::span(all.heads).subspan(first, (rank + 1) * heads / ranks - first),
                        {{0, call.sequence.grid.tokens()}}});
  }
  Exchange exchange = {.route = Route(network, inputs.query.size(0), heads, shards, requests)};
  exchange.Deliver(at::cat(rows, 3).contiguous());
  rows = exchange.Receive().chunk(std::ssize(rows), 3);
  const std::span<const int64_t> mine = requests[network.group.rank()].heads;
  if (!mine.empty()) observe(mine.front());
}

}  // namespace dsv::attention
