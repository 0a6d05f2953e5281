// The executor runs one transformer block's attention across a context-parallel group. The executor
// follows a schedule, which may divide the work between the ranks by heads, by queries, or by both.
//
// - A row is one token's query, key or value in one head. Outside attention, each rank owns the
//   rows of a range of tokens, called the rank's shard.
// - A task is the heads and queries that one rank computes in one round of the schedule. A round is
//   one exchange of inputs, followed by at most one task on each rank; see schedule.h.
// - A selective task chooses keys by scoring low-rank projections of the keys, and then fetches
//   only the chosen rows. Any other task fetches every key that is visible to the task's queries.
// - Under grouped-query attention, several query heads share one key head. A rank fetches each key
//   head once, however many of the rank's tasks read that head.
//
// Each rank sends the inputs of all rounds at the start, and each round's results as soon as they
// are computed. So a rank computes while later rounds' inputs arrive, and waits for slower ranks
// only at the end. The backward pass runs the rounds in reverse.
//
// Tensors are [batch, local tokens, heads, head_dim]. Every rank of the group makes the same calls.

#pragma once

#include <ATen/core/Tensor.h>

#include "attention/attention_record.h"
#include "attention/execution/exchange_plan.h"
#include "attention/execution/task_runner.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

struct LocalInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct KeptPass;

// A forward pass's output, and the state that its backward pass needs. An AttentionRecord covers a
// whole batch. A PassRecord covers only a range of the batch's clips, in all of which each head
// selects the same number of keys.
struct PassRecord {
  at::Tensor output;
  std::shared_ptr<const KeptPass> kept;
};

// Runs the forward pass. If any task is selective, the host waits for the device once, to learn the
// number of rows to transfer.
//
// The returned record keeps the rows fetched from other ranks if those rows take at most
// `kept_row_bytes` on every rank. Otherwise the backward pass fetches the rows again. All ranks
// must pass the same limit. `paired` may be an earlier pass over the same clips. The keys that
// `paired` selected are reused if every rank has the same tasks in both passes.
PassRecord RunForward(Network& network, TaskRunner& runner, const BlockCall& call,
                      std::shared_ptr<const ExchangePlan> plan, const LocalInputs& inputs,
                      int64_t kept_row_bytes, const KeptPass* paired = nullptr);

InputGradients RunBackward(Network& network, TaskRunner& runner, const PassRecord& record,
                           const LocalInputs& inputs, const at::Tensor& output_gradient);

// Gathers each head's video tokens on one rank, and passes them to that rank's Controller::Observe,
// which measures the head's sparsity and trains the projections that score the head's keys. The key
// heads are divided evenly among the ranks, whatever the schedule of RunForward. Each query head
// goes to the same rank as its key head.
void RunObservation(Network& network, sparsity::Controller& controller, const BlockCall& call,
                    std::span<const TokenRange> shards, const LocalInputs& inputs);

}  // namespace dsv::attention
