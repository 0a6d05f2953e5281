// Moves queries, keys, values and their results between ranks, by following a RoutePlan.
//
// A row is one token's vector in one head, and its owning rank is the rank that holds that token
// outside attention. Attention runs in rounds, each an exchange of inputs followed by at most one
// kernel call on each rank. A task is what one rank computes in one round. A Delivery moves rows
// from their owning ranks to the tasks, and a Return moves results back. route_plan.h defines the
// other terms.
//
// Every rank must make the same calls in the same order, even a rank that has no rows. The indices
// of the rows are computed on the device, and the host handles only the numbers of rows.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "attention/exchange/network.h"
#include "attention/exchange/route_plan.h"

namespace dsv::attention {

// A RoutePlan whose `runs` (its compact list of rows) have been moved to the device. It is small
// enough to cache.
struct UploadedPlan {
  UploadedPlan(const Network& network, const RouteShape& shape);

  RoutePlan plan;
  at::Tensor runs;  // [runs, 5], with the fields of RoutePlan::Run.
};

// Marks which of a plan's rows the tasks need, so that keys that no query selected are not sent.
struct RowFilter {
  at::Tensor wanted;  // uint8 on the device, with one flag for each row that the plan lists.
  // Like RoutePlan::bounds, but counting only the wanted rows.
  std::vector<int64_t> bounds;
};

// The forward pass runs the rounds in order, and the backward pass runs them in reverse.
enum class Pass { kForward, kBackward };

// A RoutePlan whose compact list of rows has been expanded to one index for each row, for use in
// one forward or backward pass. Copies of a Route share the indices.
class Route {
 public:
  // `network` must outlive the route.
  Route(Network& network, std::shared_ptr<const UploadedPlan> plan);

  // Tells the owning ranks, and any ranks that relay rows between nodes, which rows the tasks want.
  // The call waits for the device to count the wanted rows.
  //
  // `requests` has a uint8 tensor [batch, task's heads, task's tokens, 2] for each round. A row's
  // first byte is 1 if the task wants the row, and the second byte is arbitrary data for the owning
  // rank. `owned` is an output, and must start as zeros. `owned` receives both bytes for each row
  // that this rank owns, and each byte is the maximum over all tasks.
  RowFilter Request(std::span<const at::Tensor> requests, const at::Tensor& owned) const;
  // Returns a route that moves only the rows that `filter` marks as wanted.
  Route Filtered(const RowFilter& filter) const;

 private:
  friend class Delivery;
  friend class Return;
  struct State;

  explicit Route(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// Moves rows from their owning ranks to the tasks. For each round, call Start once and later
// Receive once. Start the rounds in the order that `pass` runs them (see Pass).
class Delivery {
 public:
  // `owned` holds this rank's rows, and must be contiguous.
  Delivery(Route route, Pass pass, const at::Tensor& owned);

  void Start(size_t round);
  // Returns the rows for this rank's task as [batch, task's heads, task's tokens, width]. Rows that
  // a RowFilter left out are zero.
  at::Tensor Receive(size_t round);

 private:
  Route route_;
  Pass pass_;
  at::Tensor owned_;
  at::Tensor store_;
  size_t started_ = 0;
  std::vector<at::Tensor> rows_;
  std::vector<Pending> pending_;
};

// Moves the tasks' results to the owning ranks. Call Start once for each round, in the order that
// `pass` runs them (see Pass), and then call Wait.
class Return {
 public:
  // `owned` receives the results for this rank's tokens. The results are added to `owned` if `sums`
  // is true, and otherwise overwrite `owned`.
  Return(Route route, Pass pass, const at::Tensor& owned, bool sums);

  // Sends the task's results, `parts`, concatenated along their last dimension. Pass empty tensors
  // if this rank has no task in the round.
  void Start(size_t round, at::TensorList parts);
  void Wait();

 private:
  Route route_;
  Pass pass_;
  at::Tensor owned_;
  bool sums_;
  at::Tensor store_;
  std::vector<Pending> pending_;
};

}  // namespace dsv::attention
