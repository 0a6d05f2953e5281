#include "attention/exchange/transfer_queue.h"

#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/core/thread_pool.h>

#include <exception>
#include <future>
#include <utility>

namespace dsv::attention {
namespace {

c10::Stream CurrentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

struct TransferQueue::Thread {
  // The first exception that a transfer threw. Later transfers rethrow this exception instead of
  // running, because the ranks' collectives no longer match.
  std::exception_ptr failure;
  c10::ThreadPool pool{1};
};

TransferQueue::TransferQueue(at::Device device) : device_(device) {}

TransferQueue::~TransferQueue() = default;

Pending TransferQueue::Post(std::function<void()> transfer) {
  return device_.is_cpu() ? PostToThread(std::move(transfer)) : PostToStream(std::move(transfer));
}

Pending TransferQueue::PostToStream(std::function<void()> transfer) {
  const c10::Stream callers = CurrentStream(device_);
  if (!stream_) {
    stream_ = c10::impl::VirtualGuardImpl(device_.type())
                  .getStreamFromGlobalPool(callers.device(), /*isHighPriority=*/true);
  }
  c10::Event ready(device_.type());
  ready.record(callers);
  ready.block(*stream_);
  {
    const c10::StreamGuard guard(*stream_);
    transfer();
  }
  const auto done = std::make_shared<c10::Event>(device_.type());
  done->record(*stream_);
  // Keep `transfer`, and so its tensors, alive until Wait. Otherwise the caching allocator could
  // reuse the tensors' memory while the transfer's CUDA stream is still running.
  return Pending(
      [done, device = device_, held = std::move(transfer)] { done->block(CurrentStream(device)); });
}

Pending TransferQueue::PostToThread(std::function<void()> transfer) {
  if (!thread_) thread_ = std::make_unique<Thread>();
  const auto done = std::make_shared<std::promise<void>>();
  const auto held = std::make_shared<std::function<void()>>(std::move(transfer));
  Pending pending([result = done->get_future().share()] { result.get(); });
  thread_->pool.run(
      [done, held, &failure = thread_->failure, inference = c10::InferenceMode::is_enabled()] {
        try {
          const c10::InferenceMode mode(inference);
          // Destroy the transfer, and so its references to tensors, before waking the caller, which
          // may then pass those tensors to Python.
          const std::function<void()> run = std::exchange(*held, nullptr);
          if (!failure) run();
        } catch (...) {
          failure = std::current_exception();
        }
        failure ? done->set_exception(failure) : done->set_value();
      });
  return pending;
}

}  // namespace dsv::attention
