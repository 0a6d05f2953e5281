#include "worker/train/agreement.h"

#include <ATen/ATen.h>

#include <exception>
#include <optional>
#include <string>

#include "worker/data/errors.h"

namespace dsv::train {

void RunOnAllOrNone(const parallel::ProcessGroup& ranks, const std::function<void()>& work) {
  std::optional<std::string> failure;
  try {
    work();
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  const at::Tensor first = at::full({1}, failure ? ranks.rank() : ranks.size(), at::kLong);
  ranks.AllReduce(first, parallel::Reduction::kMin).Wait();
  if (const int rank = first.item<int>(); rank < ranks.size()) {
    throw data::JobError(ranks.BroadcastBytes(failure.value_or(""), rank));
  }
}

}  // namespace dsv::train
