// executor.h defines rows, tasks and rounds. This file uses three more terms:
//
// - A segment is a range of tokens whose queries all see the same keys (see mask/mask.h).
// - A cell is a fixed range of a segment's tokens, within which queries and keys are sorted by
//   their features (low-rank projections). Ranks share a cell if each computes some of its queries.
// - The tail approximates unselected keys by the mean key and value of each run of 64 sorted keys.

#include "attention/execution/executor.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "attention/exchange/tail_shards.h"
#include "attention/sparsity/measuring/key_unions.h"
#include "kernels/selection.h"
#include "kernels/tensors.h"

namespace dsv::attention {

struct KeptPass {
  std::shared_ptr<const ExchangePlan> plan;
  std::vector<TaskState> tasks;  // This rank's tasks, one for each round.
  // Marks the keys that were transferred. This is set only if some task was selective.
  std::optional<RowFilter> filter;
  // This is set if selective tasks need the tail's means from the owning ranks.
  std::optional<TailShard> tail;
  // Each round's inputs and outputs. Both are empty if the backward pass must send the rows again.
  std::vector<TaskInputs> inputs;
  std::vector<at::Tensor> outputs;
};

namespace {

at::Tensor NoRows(const at::Tensor& like) {
  return at::empty({like.size(0), 0, 0, like.size(3)}, like.options());
}

// Returns the data to send for each query. Ranks that share a cell must sort the cell identically,
// so if cells are shared, the owning rank computes each query's features once and appends them.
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

// Returns two bytes for each key: 1 if the task needs the key, and the index of the key's run (see
// the tail, above) within its cell. The keys of global tokens, such as text, are always needed.
at::Tensor KeyRequests(const kernels::SparsePattern& pattern, const Task& task,
                       const Schedule& schedule) {
  const mask::Mask video = task.ReceivedPartOf(schedule.video);
  const at::Tensor read = sparsity::UnionOfGroups(sparsity::KeysRead(pattern, video.tokens()));
  const at::Tensor wanted = kernels::UnpackSelection(read, video.tokens()).to(at::kByte);
  const at::Tensor runs = pattern.key_places.defined()
                              ? RunsInCell(pattern.key_places, video, schedule.cell)
                              : at::zeros_like(wanted);
  const int64_t global = schedule.tokens - schedule.video.tokens();
  return at::stack(
      {at::constant_pad_nd(wanted, {0, global}, 1), at::constant_pad_nd(runs, {0, global})}, 3);
}

at::Tensor EveryKeyRequested(const Task& task, const at::Tensor& like) {
  const int64_t tokens = layout::CountTokens(task.keys);
  const at::Tensor requests =
      at::zeros({like.size(0), std::ssize(task.heads), tokens, 2}, like.options().dtype(at::kByte));
  requests.select(3, 0).fill_(1);
  return requests;
}

at::Tensor SideBySide(const at::Tensor& key, const at::Tensor& value) {
  return at::cat({key, value}, 3).contiguous();
}

void SetKeysAndValues(const at::Tensor& side_by_side, TaskInputs& inputs) {
  const auto halves = side_by_side.chunk(2, 3);
  inputs.key = halves[0];
  inputs.value = halves[1];
}

// Returns a buffer for the outputs or gradients of this rank's own queries. If ranks share cells,
// several tasks' results are added to the buffer, so it starts at zero.
at::Tensor QueryBuffer(const Schedule& schedule, const at::Tensor& query) {
  const at::Tensor rows = at::empty(query.sizes(), query.options());
  return schedule.cells_are_shared ? rows.zero_() : rows;
}

// Sends the queries and the keys' features to the tasks, lets each selective task choose its keys,
// and tells each owning rank which of its keys to send.
void SelectKeys(Network& network, TaskRunner& runner, const BlockCall& call, const at::Tensor& key,
                Delivery& queries, const Route& keys, std::vector<TaskInputs>& inputs,
                KeptPass& kept) {
  const Schedule& schedule = kept.plan->schedule;
  const int rank = network.group().rank();
  const at::Tensor owner_features = runner.controller()->scorer().KeyFeatures(
      sparsity::HeadSet::Consecutive(call.block, 0, key.size(2)), key.transpose(1, 2));
  std::optional<Delivery> features;
  if (owner_features.defined()) {
    features.emplace(Route(network, kept.plan->features), Pass::kForward,
                     owner_features.transpose(1, 2).contiguous());
  }
  for (size_t round = 0; round < inputs.size(); ++round) {
    queries.Start(round);
    if (features) features->Start(round);
  }

  std::vector<at::Tensor> requests;
  for (size_t round = 0; round < inputs.size(); ++round) {
    const Task& task = schedule.rounds[round][rank];
    inputs[round] = SplitQueryRows(schedule, queries.Receive(round));
    const at::Tensor task_features = features ? features->Receive(round) : at::Tensor();
    if (task.kind == TaskKind::kSelective) {
      runner.Select(call, task, inputs[round], task_features, kept.tasks[round]);
      requests.push_back(KeyRequests(*kept.tasks[round].pattern, task, schedule));
    } else {
      requests.push_back(EveryKeyRequested(task, key));
    }
  }

  // Route::Request keeps the maximum of the run indices that the tasks report for a key. The
  // indices are all equal, because every task sorted the key's cell by the same features.
  const at::Tensor requested =
      at::zeros({key.size(0), key.size(1), key.size(2), 2}, key.options().dtype(at::kByte));
  kept.filter = keys.Request(requests, requested);
  if (kept.plan->tail) {
    kept.tail.emplace(schedule.shards[rank], schedule.video, schedule.cell,
                      requested.narrow(3, 1, 1));
  }
}

at::Tensor ForwardDistributed(Network& network, TaskRunner& runner, const BlockCall& call,
                              const LocalInputs& owned, bool keeps_rows, KeptPass& kept) {
  const ExchangePlan& plan = *kept.plan;
  const Schedule& schedule = plan.schedule;
  const size_t rounds = schedule.rounds.size();
  const Route query_route(network, plan.queries);
  Route key_route(network, plan.keys);
  std::vector<TaskInputs> inputs(rounds);

  Delivery queries(query_route, Pass::kForward, QueryRows(runner, call, schedule, owned.query));
  const bool selective = plan.features != nullptr;
  if (selective) {
    SelectKeys(network, runner, call, owned.key, queries, key_route, inputs, kept);
    key_route = key_route.Filtered(*kept.filter);
  }
  at::Tensor keys_and_values = SideBySide(owned.key, owned.value);
  Delivery keys(key_route, Pass::kForward, keys_and_values);
  std::optional<Delivery> tail;
  if (kept.tail) {
    tail.emplace(Route(network, plan.tail), Pass::kForward,
                 kept.tail->PartialMeans(keys_and_values));
  }
  keys_and_values.reset();
  for (size_t round = 0; round < rounds; ++round) {
    if (!selective) queries.Start(round);
    keys.Start(round);
    if (tail) tail->Start(round);
  }

  at::Tensor output = QueryBuffer(schedule, owned.query);
  Return outputs(query_route, Pass::kForward, output, schedule.cells_are_shared);
  at::Tensor fetched;
  for (size_t round = 0; round < rounds; ++round) {
    const Task& task = schedule.rounds[round][network.group().rank()];
    TaskState& state = kept.tasks[round];
    TaskInputs rows = selective ? std::exchange(inputs[round], {})
                                : SplitQueryRows(schedule, queries.Receive(round));
    if (at::Tensor arrived = keys.Receive(round); !task.reuses_keys) fetched = std::move(arrived);
    SetKeysAndValues(fetched, rows);
    if (tail) {
      const auto means = tail->Receive(round).chunk(2, 3);
      if (task.kind == TaskKind::kSelective) {
        state.pattern->tail_key = means[0];
        state.pattern->tail_value = means[1];
      }
    }
    const at::Tensor result =
        task.kind == TaskKind::kIdle ? NoRows(output) : runner.Forward(call, task, rows, state);
    outputs.Start(round, result);
    if (!keeps_rows) continue;
    kept.inputs.push_back(std::move(rows));
    kept.outputs.push_back(result);
  }
  outputs.Wait();
  return output;
}

// Sums the key and value gradients of consecutive tasks that use the same keys. The backward pass
// runs the tasks in reverse, so the task that fetched the keys comes last.
class KeyGradientSum {
 public:
  // If `task` reused another task's keys, Add moves the key and value gradients from `gradients`
  // into the running sums. If `task` fetched the keys itself, Add adds the sums to `gradients`.
  void Add(const Task& task, kernels::AttentionGradients& gradients) {
    if (key_.defined()) {
      gradients.key.add_(std::exchange(key_, {}));
      gradients.value.add_(std::exchange(value_, {}));
    }
    if (!task.reuses_keys) return;
    key_ = std::exchange(gradients.key, {});
    value_ = std::exchange(gradients.value, {});
  }

 private:
  at::Tensor key_;
  at::Tensor value_;
};

class GradientReturns {
 public:
  GradientReturns(Network& network, const KeptPass& kept, const Route& queries, const Route& keys,
                  const LocalInputs& owned)
      : kept_(kept),
        query_gradient_(QueryBuffer(kept.plan->schedule, owned.query)),
        key_value_gradient_(
            KeyValueBuffer(owned.key, owned.key.size(1), kept.plan->schedule.sums_key_gradients)),
        queries_(queries, Pass::kBackward, query_gradient_, kept.plan->schedule.cells_are_shared),
        keys_and_values_(keys, Pass::kBackward, key_value_gradient_,
                         kept.plan->schedule.sums_key_gradients) {
    if (!kept.tail) return;
    tail_gradient_ = KeyValueBuffer(owned.key, kept.tail->runs(), /*summed=*/true);
    tail_.emplace(Route(network, kept.plan->tail), Pass::kBackward, tail_gradient_, /*sums=*/true);
  }

  // Starts to send the gradients of this round's task. Nothing is sent for an undefined tensor.
  void Start(size_t round, const kernels::AttentionGradients& gradients) {
    const auto or_none = [&](const at::Tensor& rows) {
      return rows.defined() ? rows : NoRows(query_gradient_);
    };
    queries_.Start(round, or_none(gradients.query));
    keys_and_values_.Start(round, {or_none(gradients.key), or_none(gradients.value)});
    if (tail_) tail_->Start(round, {or_none(gradients.tail_key), or_none(gradients.tail_value)});
  }

  InputGradients Wait() {
    queries_.Wait();
    keys_and_values_.Wait();
    if (tail_) {
      tail_->Wait();
      kept_.tail->AddGradient(tail_gradient_, key_value_gradient_);
    }
    const auto halves = key_value_gradient_.chunk(2, 3);
    return {query_gradient_, halves[0].to(query_gradient_.scalar_type()).contiguous(),
            halves[1].to(query_gradient_.scalar_type()).contiguous()};
  }

 private:
  // Returns a buffer for key and value gradients, concatenated along the last dimension.
  static at::Tensor KeyValueBuffer(const at::Tensor& key, int64_t tokens, bool summed) {
    const std::array<int64_t, 4> shape = {key.size(0), tokens, key.size(2), 2 * key.size(3)};
    return summed ? at::zeros(shape, key.options().dtype(at::toOpMathType(key.scalar_type())))
                  : at::empty(shape, key.options());
  }

  const KeptPass& kept_;
  at::Tensor query_gradient_;
  at::Tensor key_value_gradient_;
  at::Tensor tail_gradient_;
  Return queries_;
  Return keys_and_values_;
  std::optional<Return> tail_;
};

InputGradients BackwardDistributed(Network& network, TaskRunner& runner, const PassRecord& record,
                                   const LocalInputs& owned, const at::Tensor& output_gradient) {
  const KeptPass& kept = *record.kept;
  const Schedule& schedule = kept.plan->schedule;
  const size_t rounds = schedule.rounds.size();
  const Route query_route(network, kept.plan->queries);
  Route key_route(network, kept.plan->keys);
  if (kept.filter) key_route = key_route.Filtered(*kept.filter);

  const bool resends = kept.inputs.empty();
  Delivery by_query(
      query_route, Pass::kBackward,
      (resends ? at::cat({owned.query, record.output, output_gradient}, 3) : output_gradient)
          .contiguous());
  std::optional<Delivery> keys;
  if (resends) keys.emplace(key_route, Pass::kBackward, SideBySide(owned.key, owned.value));
  for (size_t round = rounds; round-- > 0;) {
    by_query.Start(round);
    if (keys) keys->Start(round);
  }

  GradientReturns returns(network, kept, query_route, key_route, owned);
  const auto task_of = [&](size_t round) -> const Task& {
    return schedule.rounds[round][network.group().rank()];
  };
  KeyGradientSum key_gradients;
  at::Tensor fetched;
  size_t fetched_in = rounds;
  for (size_t round = rounds; round-- > 0;) {
    const TaskKind kind = task_of(round).kind;
    const auto received = by_query.Receive(round).chunk(resends ? 3 : 1, 3);
    TaskInputs rows = resends ? TaskInputs{.query = received[0]} : kept.inputs[round];
    if (keys) {
      // If this task reuses keys, wait for the round of the task that fetches those keys.
      while (fetched_in > round || task_of(fetched_in).reuses_keys) {
        fetched = keys->Receive(--fetched_in);
      }
      SetKeysAndValues(fetched, rows);
    }
    kernels::AttentionGradients gradients;
    if (kind != TaskKind::kIdle) {
      gradients = runner.Backward(rows, resends ? received[1] : kept.outputs[round],
                                  received.back(), kept.tasks[round]);
    }
    if (kind != TaskKind::kSelective) gradients.tail_key = gradients.tail_value = at::Tensor();
    key_gradients.Add(task_of(round), gradients);
    returns.Start(round, gradients);
  }
  return returns.Wait();
}

// Returns the bytes of rows that a rank would keep for the backward pass, as the maximum over
// ranks. Every rank computes the same number, so the ranks agree on whether to keep the rows.
int64_t BytesToKeep(const Schedule& schedule, const at::Tensor& query) {
  std::vector<int64_t> rows(schedule.shards.size());
  for (const Round& round : schedule.rounds) {
    for (size_t rank = 0; rank < round.size(); ++rank) {
      const Task& task = round[rank];
      rows[rank] += 2 * layout::CountTokens(task.received) * std::ssize(task.heads);
      if (!task.reuses_keys)
        rows[rank] += 2 * layout::CountTokens(task.keys) * std::ssize(task.key_heads);
    }
  }
  return std::ranges::max(rows) * query.size(0) * query.size(3) * query.element_size();
}

// Returns the schedule's tasks with global tokens (such as text) removed. RunForward compares these
// tasks, so that two passes can share selected keys even if their prompts differ in length.
std::vector<Round> VideoTasks(const Schedule& schedule) {
  std::vector<Round> rounds = schedule.rounds;
  for (Task& task : rounds | std::views::join) {
    for (std::vector<TokenRange>* ranges : {&task.queries, &task.received, &task.keys}) {
      for (TokenRange& range : *ranges) range.end = std::min(range.end, schedule.video.tokens());
      std::erase_if(*ranges, [](TokenRange range) { return range.begin >= range.end; });
    }
  }
  return rounds;
}

// Returns a view of `heads` in `owned`. The heads must be consecutive, which is true on one rank.
at::Tensor HeadsOf(const std::vector<int64_t>& heads, const at::Tensor& owned) {
  return owned.narrow(2, heads.front(), std::ssize(heads)).transpose(1, 2);
}

TaskInputs HeadsOf(const Task& task, const LocalInputs& owned) {
  return {HeadsOf(task.heads, owned.query), HeadsOf(task.key_heads, owned.key),
          HeadsOf(task.key_heads, owned.value)};
}

at::Tensor JoinHeads(std::vector<at::Tensor> parts) {
  for (at::Tensor& part : parts) part = part.transpose(1, 2);
  return kernels::Concatenate(parts, 2);
}

at::Tensor ForwardOneRank(TaskRunner& runner, const BlockCall& call, const LocalInputs& owned,
                          KeptPass& kept) {
  std::vector<at::Tensor> outputs;
  for (size_t round = 0; round < kept.tasks.size(); ++round) {
    const Task& task = kept.plan->schedule.rounds[round][0];
    outputs.push_back(runner.Forward(call, task, HeadsOf(task, owned), kept.tasks[round]));
  }
  return JoinHeads(std::move(outputs));
}

InputGradients BackwardOneRank(TaskRunner& runner, const PassRecord& record,
                               const LocalInputs& owned, const at::Tensor& output_gradient) {
  const KeptPass& kept = *record.kept;
  std::vector<at::Tensor> query_parts;
  std::vector<at::Tensor> key_parts;
  std::vector<at::Tensor> value_parts;
  KeyGradientSum key_gradients;
  for (size_t round = kept.tasks.size(); round-- > 0;) {
    const Task& task = kept.plan->schedule.rounds[round][0];
    kernels::AttentionGradients gradients =
        runner.Backward(HeadsOf(task, owned), HeadsOf(task.heads, record.output),
                        HeadsOf(task.heads, output_gradient), kept.tasks[round]);
    key_gradients.Add(task, gradients);
    query_parts.insert(query_parts.begin(), gradients.query);
    if (task.reuses_keys) continue;
    key_parts.insert(key_parts.begin(), gradients.key);
    value_parts.insert(value_parts.begin(), gradients.value);
  }
  return {JoinHeads(std::move(query_parts)), JoinHeads(std::move(key_parts)),
          JoinHeads(std::move(value_parts))};
}

}  // namespace

PassRecord RunForward(Network& network, TaskRunner& runner, const BlockCall& call,
                      std::shared_ptr<const ExchangePlan> plan, const LocalInputs& inputs,
                      int64_t kept_row_bytes, const KeptPass* paired) {
  auto kept = std::make_shared<KeptPass>();
  kept->tasks.resize(plan->schedule.rounds.size());
  if (paired != nullptr && VideoTasks(paired->plan->schedule) == VideoTasks(plan->schedule)) {
    for (size_t round = 0; round < kept->tasks.size(); ++round) {
      kept->tasks[round] = runner.WithSelectionOf(paired->tasks[round], call);
    }
  }
  kept->plan = std::move(plan);
  if (network.group().size() == 1) return {ForwardOneRank(runner, call, inputs, *kept), kept};
  const bool keeps_rows = BytesToKeep(kept->plan->schedule, inputs.query) <= kept_row_bytes;
  return {ForwardDistributed(network, runner, call, inputs, keeps_rows, *kept), kept};
}

InputGradients RunBackward(Network& network, TaskRunner& runner, const PassRecord& record,
                           const LocalInputs& inputs, const at::Tensor& output_gradient) {
  return network.group().size() == 1
             ? BackwardOneRank(runner, record, inputs, output_gradient)
             : BackwardDistributed(network, runner, record, inputs, output_gradient);
}

void RunObservation(Network& network, sparsity::Controller& controller, const BlockCall& call,
                    std::span<const TokenRange> shards, const LocalInputs& inputs) {
  const Sequence& sequence = call.sequence;
  const TokenRange video = {0, sequence.video.tokens()};
  const int rank = network.group().rank();
  const int ranks = network.group().size();
  const int64_t key_heads = inputs.key.size(2);
  const auto first_head = [&](const at::Tensor& rows, int of_rank) {
    return of_rank * key_heads / ranks * (rows.size(2) / key_heads);
  };
  // Gathers all video tokens of this rank's heads, as [batch, heads, tokens, head_dim].
  const auto gather = [&](const at::Tensor& rows) {
    if (ranks == 1) return rows.narrow(1, 0, video.end).transpose(1, 2);
    RouteShape shape = {rows.size(0), rows.size(2), {shards.begin(), shards.end()}};
    std::vector<RowRequest>& requests = shape.requests.emplace_back();
    for (int peer = 0; peer < ranks; ++peer) {
      const int64_t first = first_head(rows, peer);
      const int64_t count = first_head(rows, peer + 1) - first;
      requests.push_back({sparsity::HeadSet::Consecutive(call.block, first, count).heads, {video}});
    }
    Delivery delivery(Route(network, std::make_shared<UploadedPlan>(network, shape)),
                      Pass::kForward, rows.contiguous());
    delivery.Start(0);
    return delivery.Receive(0);
  };
  const at::Tensor query = gather(inputs.query);
  const at::Tensor key = gather(inputs.key);
  const at::Tensor value = controller.profiling() ? gather(inputs.value) : at::Tensor();
  if (query.size(1) == 0) return;
  controller.Observe(call.block, first_head(inputs.query, rank),
                     {query, key, value, sequence.video, sequence.noise_levels});
}

}  // namespace dsv::attention
