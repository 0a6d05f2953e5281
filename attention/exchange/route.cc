#include "attention/exchange/route.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <utility>

#include "attention/sparsity/device.h"
#include "kernels/tensors.h"

namespace dsv::attention {
namespace {

using Hop = RoutePlan::Hop;

at::Tensor AsRows(const at::Tensor& tensor) { return tensor.view({-1, tensor.size(-1)}); }

// Concatenates [batch, heads, tokens, width] tensors into [tokens * batch * heads, total width].
at::Tensor TokenByToken(at::TensorList parts) {
  std::vector<at::Tensor> by_token;
  for (const at::Tensor& part : parts) by_token.push_back(part.permute({2, 0, 1, 3}));
  return AsRows(kernels::Concatenate(by_token, 3).contiguous());
}

void PutRows(const at::Tensor& to, const at::Tensor& index, const at::Tensor& rows, bool sums) {
  if (rows.numel() == 0) return;
  if (sums) {
    to.index_add_(0, index, rows.to(to.scalar_type()));
    return;
  }
  // ATen scatters one element at a time, so this is faster if the rows are viewed as 16-byte
  // elements. That is possible when a row's size is a multiple of 16 bytes.
  const bool wide = rows.size(1) * rows.element_size() % 16 == 0;
  const at::ScalarType type = wide ? at::kComplexDouble : rows.scalar_type();
  to.view(type).index_copy_(0, index, rows.view(type));
}

// Expands the plan's compact `runs` (see RoutePlan::Run) into a vector with one index for each row.
at::Tensor ListRows(const UploadedPlan& uploaded) {
  const int64_t places = uploaded.plan.listed_places;
  at::Tensor rows = at::empty({places}, uploaded.runs.options());
  if (places == 0) return rows;
  const at::Tensor lengths = uploaded.runs.select(1, 4).contiguous();
  const at::Tensor ends = lengths.cumsum(0);
  at::Tensor steps = at::arange(places, rows.options());
  const at::Tensor run = at::searchsorted(ends, steps, /*out_int32=*/true, /*right=*/true);
  steps -= (ends - lengths).index_select(0, run);
  const auto along = [&](int64_t field) {
    const auto of_run = [&](int64_t i) { return uploaded.runs.select(1, i).index_select(0, run); };
    return of_run(field).addcmul_(of_run(field + 1), steps);
  };
  return rows.scatter_(0, along(0), along(2));
}

}  // namespace

UploadedPlan::UploadedPlan(const Network& network, const RouteShape& shape)
    : plan(PlanRoute(shape, network.nodes(), network.group().rank())) {
  std::vector<int64_t> fields;
  for (const RoutePlan::Run& run : std::exchange(plan.runs, {})) {
    fields.insert(fields.end(), {run.place, run.place_stride, run.row, run.row_stride, run.length});
  }
  runs = sparsity::Upload(fields, network.device()).view({std::ssize(fields) / 5, 5});
}

struct Route::State {
  const RoutePlan& plan() const { return uploaded->plan; }
  int ranks() const { return network->group().size(); }

  at::Tensor RowsOf(int side) const {
    return rows.slice(0, bounds[side * ranks()], bounds[(side + 1) * ranks()]);
  }

  std::vector<int64_t> CountsOf(int side) const {
    std::vector<int64_t> counts;
    for (int i = side * ranks(); i < (side + 1) * ranks(); ++i) {
      counts.push_back(bounds[i + 1] - bounds[i]);
    }
    return counts;
  }

  // Sends `sent` from one side of the hop (`from_side`) to the other, and returns the rows that
  // this rank receives. The rows are written to `received` if that tensor is defined.
  at::Tensor Send(const Hop& hop, int from_side, const at::Tensor& sent,
                  at::Tensor received = {}) const {
    if (!hop.crosses_ranks) return received.defined() ? received.copy_(sent) : sent;
    std::vector<int64_t> counts =
        CountsOf(from_side == hop.owner_side ? hop.task_side : hop.owner_side);
    if (!received.defined()) {
      received = at::empty({c10::sum_integers(counts), sent.size(1)}, sent.options());
    }
    network->AllToAll(received, sent, std::move(counts), CountsOf(from_side));
    return received;
  }

  void Outward(const Hop& hop, const at::Tensor& from, const at::Tensor& to, bool sums) const {
    const at::Tensor sent = from.index_select(0, RowsOf(hop.owner_side));
    if (plan().arrives_in_order) {
      Send(hop, hop.owner_side, sent, to);
    } else {
      PutRows(to, RowsOf(hop.task_side), Send(hop, hop.owner_side, sent), sums);
    }
  }

  // Sends results, as dtype `type`, one hop back towards the ranks that own the tokens.
  void ToOwners(const Hop& hop, const at::Tensor& from, const at::Tensor& to, bool sums,
                at::ScalarType type) const {
    const at::Tensor sent =
        plan().arrives_in_order ? from : from.index_select(0, RowsOf(hop.task_side)).to(type);
    PutRows(to, RowsOf(hop.owner_side), Send(hop, hop.task_side, sent), sums);
  }

  Network* network;
  std::shared_ptr<const UploadedPlan> uploaded;
  at::Tensor rows;  // The index of every row that this rank sends or receives; see RoutePlan.
  std::vector<int64_t> bounds;
  bool filtered = false;
};

Route::Route(Network& network, std::shared_ptr<const UploadedPlan> plan) {
  State state = {&network, std::move(plan)};
  state.rows = ListRows(*state.uploaded);
  state.bounds = state.plan().bounds;
  state_ = std::make_shared<State>(std::move(state));
}

RowFilter Route::Request(std::span<const at::Tensor> requests, const at::Tensor& owned) const {
  const State& route = *state_;
  const RoutePlan& plan = route.plan();
  const at::Tensor wanted = at::empty({plan.listed_places}, owned.options());
  const auto pass_on = [&](const Hop& hop, const at::Tensor& from, const at::Tensor& to) {
    const at::Tensor sent = from.index_select(0, route.RowsOf(hop.task_side));
    const at::Tensor received = route.Send(hop, hop.task_side, sent);
    to.scatter_reduce_(0, route.RowsOf(hop.owner_side).unsqueeze(1).expand({-1, 2}), received,
                       "amax");
    for (const auto& [side, rows] : {std::pair(hop.task_side, sent), {hop.owner_side, received}}) {
      wanted.narrow(0, plan.bounds[side * route.ranks()], rows.size(0)).copy_(rows.select(1, 0));
    }
  };
  const at::Tensor store =
      plan.relayed ? at::zeros({plan.store_rows, 2}, owned.options()) : AsRows(owned);
  const auto pass_all_on = [&] {
    for (size_t round = 0; round < plan.rounds.size(); ++round) {
      pass_on(plan.rounds[round].to_tasks, TokenByToken(requests[round]), store);
    }
    if (!plan.relayed) return;
    for (const RoutePlan::Round& round : plan.rounds) {
      pass_on(round.across_first, store, AsRows(owned));
      if (round.across_last.owner_side == round.across_first.owner_side) continue;
      pass_on(round.across_last, store, AsRows(owned));
    }
  };
  route.network->transfers().Post(pass_all_on).Wait();

  const at::Tensor bounds = at::constant_pad_nd(wanted.cumsum(0, at::kLong), {1, 0})
                                .index_select(0, sparsity::Upload(plan.bounds, owned.device()))
                                .cpu();
  const int64_t* first = bounds.const_data_ptr<int64_t>();
  return {wanted, {first, first + bounds.numel()}};
}

Route Route::Filtered(const RowFilter& filter) const {
  const at::Tensor places =
      at::searchsorted(filter.wanted.cumsum(0, at::kLong),
                       at::arange(1, filter.bounds.back() + 1, state_->rows.options()));
  return Route(std::make_shared<State>(State{state_->network, state_->uploaded,
                                             state_->rows.index_select(0, places), filter.bounds,
                                             /*filtered=*/true}));
}

Delivery::Delivery(Route route, Pass pass, const at::Tensor& owned)
    : route_(std::move(route)), pass_(pass), owned_(AsRows(owned)) {
  const RoutePlan& plan = route_.state_->plan();
  store_ = plan.relayed ? at::empty({plan.store_rows, owned_.size(1)}, owned.options()) : owned_;
  rows_.resize(plan.rounds.size());
  pending_.resize(plan.rounds.size());
}

void Delivery::Start(size_t round) {
  const std::shared_ptr<const Route::State>& route = route_.state_;
  const auto [tokens, batch, heads] = route->plan().rounds[round].task_shape;
  rows_[round] = at::empty({tokens, batch, heads, owned_.size(1)}, owned_.options());
  pending_[round] = route->network->transfers().Post([route, round, pass = pass_, owned = owned_,
                                                      store = store_, rows = AsRows(rows_[round])] {
    const RoutePlan& plan = route->plan();
    const RoutePlan::Round& hops = plan.rounds[round];
    if (plan.relayed) {
      route->Outward(pass == Pass::kForward ? hops.across_first : hops.across_last, owned, store,
                     /*sums=*/false);
    }
    if (route->filtered || plan.shards_overlap) rows.zero_();
    route->Outward(hops.to_tasks, store, rows, plan.shards_overlap);
  });
  if (++started_ == rows_.size()) owned_ = store_ = at::Tensor();
}

at::Tensor Delivery::Receive(size_t round) {
  pending_[round].Wait();
  return std::exchange(rows_[round], {}).permute({1, 2, 0, 3});
}

Return::Return(Route route, Pass pass, const at::Tensor& owned, bool sums)
    : route_(std::move(route)), pass_(pass), owned_(AsRows(owned)), sums_(sums) {}

void Return::Start(size_t round, at::TensorList parts) {
  const std::shared_ptr<const Route::State>& route = route_.state_;
  const at::Tensor rows = TokenByToken(parts);
  if (const RoutePlan& plan = route->plan(); plan.relayed && !store_.defined()) {
    const std::array<int64_t, 2> shape = {plan.store_rows, owned_.size(1)};
    store_ = plan.store_is_shared ? at::zeros(shape, owned_.options())
                                  : at::empty(shape, rows.options());
  }
  pending_.push_back(route->network->transfers().Post(
      [route, round, rows, pass = pass_, owned = owned_, store = store_, sums = sums_] {
        const RoutePlan& plan = route->plan();
        const RoutePlan::Round& hops = plan.rounds[round];
        const at::ScalarType type = rows.scalar_type();
        if (!plan.relayed) return route->ToOwners(hops.to_tasks, rows, owned, sums, type);
        route->ToOwners(hops.to_tasks, rows, store, plan.store_is_shared, type);
        route->ToOwners(pass == Pass::kForward ? hops.across_last : hops.across_first, store, owned,
                        sums, type);
      }));
}

void Return::Wait() {
  for (Pending& pending : pending_) pending.Wait();
  store_.reset();
}

}  // namespace dsv::attention
