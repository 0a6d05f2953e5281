#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <utility>
#include <vector>

#include "worker/data/clip_loader.h"
#include "worker/data/sample_order.h"

namespace dsv::trainer {

// Loads the next micro-batch in the background while the caller computes on this one.
class Prefetcher {
 public:
  explicit Prefetcher(ClipLoader loader) : loader_(std::move(loader)) {}

  void Enqueue(const std::vector<MicroBatch>& micro_batches);

  // The oldest that was enqueued. Throws what loading it threw.
  Batch Take();

 private:
  void StartNext();

  ClipLoader loader_;
  std::deque<MicroBatch> waiting_;
  std::future<Batch> loading_;  // Last, since its destructor waits for the loader.
};

}  // namespace dsv::trainer
