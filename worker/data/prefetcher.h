#pragma once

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

  // Returns the next micro-batch, in the order of Enqueue. It rethrows any error from loading it.
  Batch Take();

 private:
  void StartNext();

  ClipLoader loader_;
  std::deque<MicroBatch> waiting_;
  std::future<Batch> loading_;  // Declared last, since its destructor waits for the loader.
};

}  // namespace dsv::trainer
