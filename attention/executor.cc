#include "attention/executor.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <optional>

#include "attention/exchange/tail_shards.h"
#include "attention/round_exchanges.h"
#include "attention/sparsity/key_unions.h"
#include "kernels/selection.h"

namespace dsv::attention {

struct KeptAttention {
  Schedule schedule;
  std::vector<TaskState> tasks;   // This rank's, by round.
  std::vector<RowMasks> fetched;  // By round: the rows that selective tasks asked for.
};

namespace {

// What a rank returns along an exchange in which it requests nothing.
at::Tensor NoRows(const at::Tensor& like) {
  return at::empty({like.size(0), 0, 0, like.size(3)}, like.options());
}

// Lets selective tasks choose from the keys' features, tells each home which rows they want, and
// narrows the exchanges to those. The queries stay at the tasks.
void RequestSelectedKeys(TaskRunner& runner, const BlockCall& call, int rank,
                         const LocalInputs& home, std::vector<RoundExchanges>& exchanges,
                         KeptAttention& kept) {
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

  for (const size_t round : rounds) {
    const Task& task = kept.schedule.rounds[round][rank];
    Exchange& queries = exchanges[round].queries;
    Exchange& keys = *exchanges[round].selected_keys;
    const at::Tensor task_features = features.defined() ? keys.Receive() : at::Tensor();
    at::Tensor wanted = at::empty({0, 0, 0}, home.key.options().dtype(at::kByte));
    if (task.kind == TaskKind::kSelective) {
      TaskState& state = kept.tasks[round];
      runner.Select(call, task, queries.route.Receive(*queries.delivery), task_features, state);
      wanted = kernels::UnpackSelection(sparsity::UnionOfGroups(state.attention.pattern->selection),
                                        kept.schedule.grid_tokens)
                   .to(at::kByte);
      wanted = at::constant_pad_nd(wanted, {0, call.sequence.global_tokens}, 1);
    }
    keys.Return({wanted.unsqueeze(3)});
  }

  std::vector<at::Tensor> masks;
  std::vector<int64_t> sizes;
  for (const size_t round : rounds) {
    Transfer& request = *exchanges[round].selected_keys->returned;
    for (const at::Tensor& mask : {request.Wait(), request.sent}) {
      masks.push_back(mask);
      sizes.push_back(mask.size(0));
    }
  }
  masks = at::cat(masks).cpu().split_with_sizes(sizes);
  for (size_t i = 0; i < rounds.size(); ++i) {
    kept.fetched[rounds[i]] = {.home = masks[2 * i], .task = masks[2 * i + 1]};
    std::optional<Exchange>& keys = exchanges[rounds[i]].selected_keys;
    keys = Exchange{.route = keys->route.Filter(kept.fetched[rounds[i]])};
  }
}

at::Tensor ForwardTogether(Network& network, TaskRunner& runner, const BlockCall& call,
                           const LocalInputs& inputs, KeptAttention& kept) {
  const Schedule& schedule = kept.schedule;
  const int rank = network.group.rank();
  const LocalInputs home = {inputs.query.contiguous(), inputs.key, inputs.value};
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
    if (!tail.defined())
      tail = TailShares(keys_and_values, schedule.shards[rank], schedule.grid_tokens);
    round.tail->Deliver(tail);
  }

  for (size_t round = 0; round < exchanges.size(); ++round) {
    const Task& task = schedule.rounds[round][rank];
    TaskState& state = kept.tasks[round];
    TaskInputs rows = {.query = exchanges[round].queries.Receive()};
    ReceiveKeys(exchanges[round], task, rows);
    if (exchanges[round].tail) {
      const auto means = exchanges[round].tail->Receive().chunk(2, 3);
      if (task.kind == TaskKind::kSelective) {
        state.attention.pattern->tail_key = means[0];
        state.attention.pattern->tail_value = means[1];
      }
    }
    exchanges[round].queries.Return({task.kind == TaskKind::kIdle
                                         ? NoRows(home.query)
                                         : runner.Forward(call, task, rows, state)});
  }

  at::Tensor output = at::empty(home.query.sizes(), home.query.options());
  for (RoundExchanges& round : exchanges)
    round.queries.route.CopyHome(*round.queries.returned, output);
  return output;
}

InputGradients CollectGradients(const Schedule& schedule, TokenRange shard, const at::Tensor& query,
                                std::vector<RoundExchanges>& exchanges) {
  const auto pair_shape = [&](int64_t tokens) {
    return std::vector<int64_t>{query.size(0), tokens, query.size(2), 2 * query.size(3)};
  };
  const at::TensorOptions exact = query.options().dtype(at::toOpMathType(query.scalar_type()));
  const at::Tensor of_query = at::empty(query.sizes(), query.options());
  const at::Tensor of_pair = schedule.heads_are_whole
                                 ? at::empty(pair_shape(shard.size()), query.options())
                                 : at::zeros(pair_shape(shard.size()), exact);
  at::Tensor of_tail;
  for (RoundExchanges& round : exchanges) {
    round.queries.route.CopyHome(*round.queries.returned, of_query);
    if (schedule.heads_are_whole) {
      round.all_keys->route.CopyHome(*round.all_keys->returned, of_pair);
      continue;
    }
    for (std::optional<Exchange>* keys : {&round.all_keys, &round.selected_keys}) {
      if (*keys) (*keys)->route.AddHome(*(*keys)->returned, of_pair);
    }
    if (!round.tail) continue;
    if (!of_tail.defined())
      of_tail = at::zeros(pair_shape(TailRuns(shard, schedule.grid_tokens).size()), exact);
    round.tail->route.AddHome(*round.tail->returned, of_tail);
  }
  if (of_tail.defined()) of_pair.add_(TailSharesBackward(of_tail, shard, schedule.grid_tokens));
  const auto halves = of_pair.chunk(2, 3);
  return {of_query, halves[0].to(query.scalar_type()).contiguous(),
          halves[1].to(query.scalar_type()).contiguous()};
}

InputGradients BackwardTogether(Network& network, TaskRunner& runner, const AttentionRecord& record,
                                const LocalInputs& home, const at::Tensor& output_gradient) {
  const KeptAttention& kept = *record.kept;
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
  return CollectGradients(schedule, schedule.shards[rank], home.query, exchanges);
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
                        KeptAttention& kept) {
  std::vector<at::Tensor> outputs;
  for (size_t round = 0; round < kept.tasks.size(); ++round) {
    const Task& task = kept.schedule.rounds[round][0];
    outputs.push_back(runner.Forward(call, task, HeadsOf(task, home), kept.tasks[round]));
  }
  return JoinHeads(std::move(outputs));
}

InputGradients BackwardAlone(TaskRunner& runner, const AttentionRecord& record,
                             const LocalInputs& home, const at::Tensor& output_gradient) {
  const KeptAttention& kept = *record.kept;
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

AttentionRecord RunForward(Network& network, TaskRunner& runner, const BlockCall& call,
                           Schedule schedule, const LocalInputs& inputs) {
  auto kept = std::make_shared<KeptAttention>();
  kept->tasks.resize(schedule.rounds.size());
  kept->fetched.resize(schedule.rounds.size());
  kept->schedule = std::move(schedule);
  return {.output = network.group.size() == 1
                        ? ForwardAlone(runner, call, inputs, *kept)
                        : ForwardTogether(network, runner, call, inputs, *kept),
          .kept = kept};
}

InputGradients RunBackward(Network& network, TaskRunner& runner, const AttentionRecord& record,
                           const LocalInputs& inputs, const at::Tensor& output_gradient) {
  return network.group.size() == 1
             ? BackwardAlone(runner, record, inputs, output_gradient)
             : BackwardTogether(network, runner, record, inputs, output_gradient);
}

void RunObservation(Network& network, sparsity::Controller& controller, const BlockCall& call,
                    std::span<const TokenRange> shards, const LocalInputs& inputs) {
  const int ranks = network.group.size();
  if (ranks == 1) {
    const auto of_grid = [&](const at::Tensor& rows) {
      return rows.narrow(1, 0, call.sequence.grid.tokens()).transpose(1, 2);
    };
    controller.Observe(call.block, 0, of_grid(inputs.query), of_grid(inputs.key),
                       call.sequence.grid);
    return;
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
  exchange.Deliver(at::cat({inputs.query, inputs.key}, 3).contiguous());
  const auto halves = exchange.Receive().chunk(2, 3);
  const std::span<const int64_t> mine = requests[network.group.rank()].heads;
  if (!mine.empty())
    controller.Observe(call.block, mine.front(), halves[0], halves[1], call.sequence.grid);
}

}  // namespace dsv::attention
