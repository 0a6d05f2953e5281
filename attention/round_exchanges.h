// The routes that one round of a schedule needs, with their transfers.

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "attention/exchange/route.h"
#include "attention/schedule.h"
#include "attention/task_runner.h"

namespace dsv::attention {

// A route and its transfer in each direction.
struct Exchange {
  Route route;
  std::optional<Transfer> delivery;
  std::optional<Transfer> returned;

  // Does nothing if a delivery is already under way.
  void Deliver(const at::Tensor& home) {
    if (!delivery) delivery = route.Deliver(home);
  }
  at::Tensor Receive() {
    at::Tensor rows = route.Receive(*delivery);
    delivery.reset();
    return rows;
  }
  void Return(at::TensorList parts) { returned = route.Return(parts); }
};

// One round's exchanges, each present if any rank's task needs it.
struct RoundExchanges {
  Exchange queries;
  std::optional<Exchange> all_keys;
  std::optional<Exchange>
      selected_keys;  // Every row of the selective tasks' heads, until filtered.
  std::optional<Exchange> tail;
};

// `home` is any tensor of this rank's rows; only its batch and heads matter.
RoundExchanges MakeExchanges(Network& network, const TaskRunner& runner, const Schedule& schedule,
                             const Round& round, const at::Tensor& home);

// Starts all but the tail.
void DeliverRound(RoundExchanges& exchanges, const at::Tensor& queries,
                  const at::Tensor& keys_and_values);

// Sets the keys and values of `inputs`, unless this rank's `task` is idle.
void ReceiveKeys(RoundExchanges& exchanges, const Task& task, TaskInputs& inputs);

}  // namespace dsv::attention
