// The routes that a schedule needs, made once and kept.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "attention/exchange/route.h"
#include "attention/schedule.h"

namespace dsv::attention {

struct ExchangePlan {
  Schedule schedule;
  // All are null on one rank.
  std::shared_ptr<const UploadedPlan> queries;
  std::shared_ptr<const UploadedPlan> keys;
  // Null unless some task is selective: its keys' features, and the tail's means if there is one.
  std::shared_ptr<const UploadedPlan> features;
  std::shared_ptr<const UploadedPlan> tail;
};

class ExchangePlans {
 public:
  // `network` must outlive this.
  ExchangePlans(const Network& network, int64_t heads, bool tail)
      : network_(network), heads_(heads), tail_(tail) {}

  // Blocks with equal schedules share one.
  std::shared_ptr<const ExchangePlan> For(Schedule schedule, int64_t batch);

 private:
  ExchangePlan Make(const Schedule& schedule, int64_t batch) const;

  const Network& network_;
  int64_t heads_;
  bool tail_;
  std::map<std::tuple<int64_t, Schedule>, std::shared_ptr<const ExchangePlan>> plans_;
};

}  // namespace dsv::attention
