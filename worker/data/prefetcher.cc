#include "worker/data/prefetcher.h"

#include <ATen/Parallel.h>

#include <utility>

namespace dsv::trainer {

void Prefetcher::Enqueue(const std::vector<MicroBatch>& micro_batches) {
  waiting_.insert(waiting_.end(), micro_batches.begin(), micro_batches.end());
  StartNext();
}

Batch Prefetcher::Take() {
  Batch batch = loading_.get();
  StartNext();
  return batch;
}

void Prefetcher::StartNext() {
  if (loading_.valid() || waiting_.empty()) return;
  loading_ = std::async(std::launch::async, [this, samples = std::move(waiting_.front())] {
    at::init_num_threads();
    return loader_.Load(samples);
  });
  waiting_.pop_front();
}

}  // namespace dsv::trainer
