// The executor runs one block's attention across a context-parallel group, by following a schedule.
// The schedule may split the work by heads, by queries, or by any mixture of the two.
//
// - A row is one token's query, key or value in one head. Outside attention, each rank owns the
//   rows of a range of tokens, which is its shard.
// - A task is the heads and queries that one rank computes in one round of the schedule. A round is
//   one exchange of inputs, followed by at most one task on each rank; see schedule.h.
// - A selective task first selects its keys from their low-rank features, and then fetches only
//   the selected rows. Any other task fetches all the keys that the mask lets its queries see.
// - Under grouped-query attention, keys and values have fewer heads than queries. A rank fetches
//   each such head once, however many of its tasks read it.
//
// The inputs of all rounds are sent at the start, and each round's results as soon as they exist. A
// rank therefore computes while later rounds arrive, and waits for slower ranks only at the end.
// The backward pass takes the rounds in reverse.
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

// This holds a forward pass's output and what its backward pass needs. It is like an
// AttentionRecord, but covers only clips that agree on the number of keys that each head selects.
struct PassRecord {
  at::Tensor output;
  std::shared_ptr<const KeptPass> kept;
};

// Runs the forward pass. If there are selective tasks, it waits for the device once, to learn the
// number of rows to transfer.
//
// The record keeps the fetched rows if they take at most `kept_row_bytes` on every rank; otherwise
// the backward pass sends them again. All ranks must give the same limit. `paired` may be an
// earlier pass over the same clips, and its selected keys are reused if every rank had the same
// tasks then as now.
PassRecord RunForward(Network& network, TaskRunner& runner, const BlockCall& call,
                      std::shared_ptr<const ExchangePlan> plan, const LocalInputs& inputs,
                      int64_t kept_row_bytes, const KeptPass* paired = nullptr);

InputGradients RunBackward(Network& network, TaskRunner& runner, const PassRecord& record,
                           const LocalInputs& inputs, const at::Tensor& output_gradient);

// Sends all of each head's video tokens to one rank, whose controller (see sparsity/controller.h)
// uses them to train the head's key predictor and to measure its sparsity. The key heads are dealt
// out evenly, each with the query heads that read it, whatever the schedule of attention itself.
void RunObservation(Network& network, sparsity::Controller& controller, const BlockCall& call,
                    std::span<const TokenRange> shards, const LocalInputs& inputs);

}  // namespace dsv::attention
