// Plans how queries, keys and values travel between ranks, and caches the plans. Each plan is for
// one schedule, which lists the tasks (heads and queries) that each rank computes; see schedule.h.
//
// A key's features are its low-rank projection, which is used to select keys. The tail is the mean
// keys and values that approximate the keys that were not selected; see exchange/tail_shards.h.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "attention/exchange/route.h"
#include "attention/execution/schedule.h"

namespace dsv::attention {

struct ExchangePlan {
  Schedule schedule;
  // `queries` plans the transfers of queries and outputs, and `keys` the transfers of keys and
  // values. Both are null if the context-parallel group has one rank.
  std::shared_ptr<const UploadedPlan> queries;
  std::shared_ptr<const UploadedPlan> keys;
  // These plan the transfers of the keys' features and of the tail. Both are null unless some task
  // fetches only the keys that its queries selected.
  std::shared_ptr<const UploadedPlan> features;
  std::shared_ptr<const UploadedPlan> tail;
};

class ExchangePlans {
 public:
  // `network` must outlive this object. `tail` says whether sparse heads use the tail.
  ExchangePlans(const Network& network, bool tail) : network_(network), tail_(tail) {}

  // Returns a cached or new plan. Transformer blocks with equal schedules share one plan.
  std::shared_ptr<const ExchangePlan> For(Schedule schedule, int64_t batch);

 private:
  ExchangePlan Make(const Schedule& schedule, int64_t batch) const;

  const Network& network_;
  bool tail_;
  std::map<std::tuple<int64_t, Schedule>, std::shared_ptr<const ExchangePlan>> plans_;
};

}  // namespace dsv::attention
