// Runs transfers beside the caller's compute, one after another in the order given.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <optional>

#include "attention/exchange/process_group.h"

namespace dsv::attention {

// A transfer of two hops has work to do between them, which the caller must not wait for. So on a
// GPU transfers get a stream of their own, and on the CPU a thread.
class TransferQueue {
 public:
  explicit TransferQueue(at::Device device);
  ~TransferQueue();

  // `transfer` sees all that the caller has done so far. It must own what it uses, which is then
  // held until the result is waited for, and write its results to tensors that the caller made.
  // The caller starts no collective on the same group meanwhile. Wait throws what it threw.
  [[nodiscard]] Pending Post(std::function<void()> transfer);

 private:
  struct Thread;

  Pending PostToStream(std::function<void()> transfer);
  Pending PostToThread(std::function<void()> transfer);

  at::Device device_;
  // Made on first use.
  std::optional<c10::Stream> stream_;
  std::unique_ptr<Thread> thread_;
};

}  // namespace dsv::attention
