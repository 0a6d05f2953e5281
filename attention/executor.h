// Runs any schedule: head-wise, sequence-wise, hybrid, or with heads split by query groups.
//
// All rounds' inputs are sent at the start and each round's results as soon as they exist, so a
// rank computes while later rounds arrive, and waits for slower ranks only at the end. The backward
// pass takes the rounds in reverse.
//
// Tensors are [batch, local tokens, heads, head_dim]. Every rank of the group makes the same calls.

#pragma once

#include <ATen/core/Tensor.h>

#include "attention/attention_record.h"
#include "attention/exchange_plan.h"
#include "attention/sparsity/controller.h"
#include "attention/task_runner.h"

namespace dsv::attention {

struct LocalInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct KeptPass;

// An AttentionRecord for clips that share one dispatch.
struct PassRecord {
  at::Tensor output;
  std::shared_ptr<const KeptPass> kept;
};

// With selective tasks it waits for the device once, to learn how many rows travel. If no
// rank's rows come to more than `kept_row_bytes`, which all ranks give alike, the record holds
// them; otherwise the backward pass sends them again. `paired` is an earlier pass over the same
// clips, whose selections are used again if its ranks had the same tasks.
PassRecord RunForward(Network& network, TaskRunner& runner, const BlockCall& call,
                      std::shared_ptr<const ExchangePlan> plan, const LocalInputs& inputs,
                      int64_t kept_row_bytes, const KeptPass* paired = nullptr);

InputGradients RunBackward(Network& network, TaskRunner& runner, const PassRecord& record,
                           const LocalInputs& inputs, const at::Tensor& output_gradient);

// Shows each head to one rank's controller. Heads are dealt evenly, whatever the layout.
void RunObservation(Network& network, sparsity::Controller& controller, const BlockCall& call,
                    std::span<const TokenRange> shards, const LocalInputs& inputs);

}  // namespace dsv::attention
