// Carries out a RoutePlan: deliveries from home to the tasks, and returns the other way.
//
// Every rank makes the same calls in the same order, even one that has no rows. The device works
// out where each row goes; the host handles only counts.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "attention/exchange/network.h"
#include "attention/exchange/route_plan.h"

namespace dsv::attention {

// A plan with its runs on the device. It is small enough to keep.
struct UploadedPlan {
  UploadedPlan(const Network& network, const RouteShape& shape);

  RoutePlan plan;
  at::Tensor runs;  // [runs, 5]
};

// The rows of a plan that its tasks turned out to want.
struct RowFilter {
  at::Tensor wanted;  // uint8 on the device, by place.
  std::vector<int64_t> bounds;
};

// The forward pass takes the rounds in order, and the backward pass in reverse.
enum class Pass { kForward, kBackward };

// A plan with every row's place worked out, for one pass. Copies share it.
class Route {
 public:
  // `network` must outlive it.
  Route(Network& network, std::shared_ptr<const UploadedPlan> plan);

  // Tells relays and homes which rows the tasks want, and waits for the device to count them. For
  // each round, `requests` is uint8 [batch, the task's heads, its tokens, 2]: 1 if it wants the
  // row, and a note. `home` starts as zeros, and receives the largest of each.
  RowFilter Request(std::span<const at::Tensor> requests, const at::Tensor& home) const;
  Route Filtered(const RowFilter& filter) const;

 private:
  friend class Delivery;
  friend class Return;
  struct State;

  explicit Route(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// Each round is started once, in the pass's order, and then received once.
class Delivery {
 public:
  // `home` is contiguous.
  Delivery(Route route, Pass pass, const at::Tensor& home);

  void Start(size_t round);
  // [batch, the task's heads, its tokens, width]. Rows that a filter left out are zero.
  at::Tensor Receive(size_t round);

 private:
  Route route_;
  Pass pass_;
  at::Tensor home_;
  at::Tensor store_;
  size_t started_ = 0;
  std::vector<at::Tensor> rows_;
  std::vector<Pending> pending_;
};

// Each round is started once, in the pass's order.
class Return {
 public:
  // What arrives is added to `home` if `sums`, and otherwise replaces its rows.
  Return(Route route, Pass pass, const at::Tensor& home, bool sums);

  // `parts` go side by side. Where this rank requests nothing they are empty.
  void Start(size_t round, at::TensorList parts);
  void Wait();

 private:
  Route route_;
  Pass pass_;
  at::Tensor home_;
  bool sums_;
  at::Tensor store_;
  std::vector<Pending> pending_;
};

}  // namespace dsv::attention
