// Runs transfers in the background while the caller computes. The transfers run one at a time, in
// the order of the calls to Post.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <optional>

#include "attention/exchange/process_group.h"

namespace dsv::attention {

// A transfer between nodes may consist of two collectives with a copy between them (see
// route_plan.h). Transfers run on a separate CUDA stream, or on a separate thread if the device is
// a CPU, so neither the collectives nor the copy block the caller.
class TransferQueue {
 public:
  explicit TransferQueue(at::Device device);
  ~TransferQueue();

  // Queues `transfer` to run after all work that the caller has issued so far. `transfer` must
  // capture its tensors by value, which keeps the tensors alive until Pending::Wait, and must write
  // its results to tensors that the caller allocated. The caller must not start a collective on the
  // same process group until Wait returns. Wait rethrows any exception from `transfer`.
  [[nodiscard]] Pending Post(std::function<void()> transfer);

 private:
  struct Thread;

  Pending PostToStream(std::function<void()> transfer);
  Pending PostToThread(std::function<void()> transfer);

  at::Device device_;
  // These are created on first use.
  std::optional<c10::Stream> stream_;
  std::unique_ptr<Thread> thread_;
};

}  // namespace dsv::attention
