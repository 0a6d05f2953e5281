// Moving rows between the ranks that hold tokens and the ranks that compute with them.
//
// A row belongs to one clip, token and head. At home, rows are [batch, local tokens, heads, width].
// A task sees its own as [batch, its heads, its tokens, width]; they lie token by token, which is
// the order in which they arrive, so they are not copied again.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "attention/exchange/process_group.h"
#include "attention/sparsity/token_range.h"

namespace dsv::attention {

using sparsity::TokenRange;

// A context-parallel group, and what this rank has sent to the others in it.
struct Network {
  ProcessGroup group;
  at::Device device = at::kCPU;
  int64_t bytes_sent = 0;
};

// The rows that one rank's task wants. No heads: none.
struct RowRequest {
  std::span<const int64_t> heads;
  std::vector<TokenRange> tokens;
};

// An all-to-all under way. Every rank must wait for it, even one that receives nothing.
struct Transfer {
  const at::Tensor& Wait() {
    pending.Wait();
    return received;
  }

  at::Tensor sent;
  at::Tensor received;
  Pending pending;
};

// Which of a route's rows to keep: uint8 on the CPU, one for each row in travelling order.
struct RowMasks {
  at::Tensor home;
  at::Tensor task;
};

// Every rank builds it from the same arguments, and starts the same transfers in the same order.
class Route {
 public:
  // `shards` and `requests` are by rank. A token in several shards arrives as their sum.
  Route(Network& network, int64_t batch, int64_t heads, std::span<const TokenRange> shards,
        std::span<const RowRequest> requests);

  // From home to the tasks. `home` is contiguous.
  Transfer Deliver(const at::Tensor& home) const;
  // Rows that a filter left out are zero.
  at::Tensor Receive(Transfer& delivery) const;

  // From the tasks to home, `parts` side by side. Where this rank requests nothing they are empty.
  Transfer Return(at::TensorList parts) const;
  void CopyHome(Transfer& returned, const at::Tensor& home) const;
  void AddHome(Transfer& returned, const at::Tensor& home) const;

  // The route for some rows alone. Shards must not overlap.
  Route Filter(const RowMasks& masks) const;

 private:
  Transfer Send(at::Tensor rows, const std::vector<int64_t>& send_counts,
                const std::vector<int64_t>& receive_counts) const;

  Network* network_;
  bool crosses_ranks_ = false;

  std::vector<int64_t> home_counts_;  // Rows for each rank's task.
  std::vector<int64_t> home_rows_;    // Their places at home.
  at::Tensor home_index_;             // The same, on the device.

  std::vector<int64_t> task_counts_;  // Rows from each rank's home.
  std::vector<int64_t> task_shape_;   // Tokens, batch, heads.
  at::Tensor task_index_;             // Their places in the task; undefined if they just fill it.
  bool shards_overlap_ = false;
};

}  // namespace dsv::attention
