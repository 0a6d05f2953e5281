#include "worker/engine/agreement.h"

#include <ATen/ATen.h>

#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "worker/io/errors.h"

namespace dsv::trainer {

void RunOnAllOrNone(const attention::ProcessGroup& ranks, const std::function<void()>& work) {
  std::optional<std::string> failure;
  bool transient = true;
  try {
    work();
  } catch (const JobError& error) {
    failure = error.what();
    transient = error.transient();
  } catch (const std::exception& error) {
    failure = error.what();
    transient = false;
  }
  const at::Tensor least =
      at::tensor(std::vector<int>{failure ? ranks.rank() : ranks.size(), transient});
  ranks.AllReduce(least, attention::Reduction::kMin).Wait();
  if (const int first = least[0].item<int>(); first < ranks.size()) {
    throw JobError(ranks.BroadcastBytes(failure.value_or(""), first), least[1].is_nonzero());
  }
}

}  // namespace dsv::trainer
