// This file plans how queries, keys and values travel between the ranks under a schedule, and
// caches the plans. schedule.h explains schedules and their tasks.
//
// A key's features are the low-rank projection by which it is scored. The tail is the mean keys and
// values that stand in for the keys that were not selected; see attention/exchange/tail_shards.h.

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
  // The routes of queries and outputs, and of keys and values. Both are null if the
  // context-parallel group has one rank.
  std::shared_ptr<const UploadedPlan> queries;
  std::shared_ptr<const UploadedPlan> keys;
  // The routes of the keys' low-rank features and of the tail's means. They are null unless some
  // task fetches only selected keys.
  std::shared_ptr<const UploadedPlan> features;
  std::shared_ptr<const UploadedPlan> tail;
};

class ExchangePlans {
 public:
  // `network` must outlive this. `tail` says whether sparse heads have a tail.
  ExchangePlans(const Network& network, bool tail) : network_(network), tail_(tail) {}

  // Blocks with equal schedules get the same plan.
  std::shared_ptr<const ExchangePlan> For(Schedule schedule, int64_t batch);

 private:
  ExchangePlan Make(const Schedule& schedule, int64_t batch) const;

  const Network& network_;
  bool tail_;
  std::map<std::tuple<int64_t, Schedule>, std::shared_ptr<const ExchangePlan>> plans_;
};

}  // namespace dsv::attention
