#include "attention/exchange/route.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <numeric>

#include "attention/sparsity/device.h"

namespace dsv::attention {
namespace {

at::Tensor AsRows(const at::Tensor& tensor) { return tensor.view({-1, tensor.size(-1)}); }

// ATen scatters element by element, so rows go as 16-byte elements where they can.
at::Tensor ScatterRows(const at::Tensor& to, const at::Tensor& index, const at::Tensor& rows) {
  const bool wide = rows.numel() > 0 && rows.size(1) * rows.element_size() % 16 == 0;
  const at::ScalarType type = wide ? at::kComplexDouble : rows.scalar_type();
  to.view(type).index_copy_(0, index, rows.view(type));
  return to;
}

// The places of the rows that `mask` keeps. Lowers `counts`, which cut the rows into parts, to
// match.
std::vector<int64_t> KeptRows(const at::Tensor& mask, std::vector<int64_t>& counts) {
  const uint8_t* keep = mask.const_data_ptr<uint8_t>();
  std::vector<int64_t> kept;
  int64_t row = 0;
  for (int64_t& count : counts) {
    const int64_t before = std::ssize(kept);
    for (const int64_t end = row + count; row < end; ++row) {
      if (keep[row] != 0) kept.push_back(row);
    }
    count = std::ssize(kept) - before;
  }
  return kept;
}

}  // namespace

Route::Route(Network& network, int64_t batch, int64_t heads, std::span<const TokenRange> shards,
             std::span<const RowRequest> requests)
    : network_(&network), home_counts_(shards.size()), task_counts_(shards.size()) {
  const TokenRange home = shards[network.group.rank()];
  for (size_t peer = 0; peer < requests.size(); ++peer) {
    if (requests[peer].heads.empty()) continue;
    const int64_t before = std::ssize(home_rows_);
    for (const TokenRange& range : requests[peer].tokens) {
      if (range.Intersect(shards[peer]) != range) crosses_ranks_ = true;
      const TokenRange here = range.Intersect(home);
      for (int64_t token = here.begin; token < here.end; ++token) {
        for (int64_t clip = 0; clip < batch; ++clip) {
          const int64_t first_head = (clip * home.size() + token - home.begin) * heads;
          for (const int64_t head : requests[peer].heads) home_rows_.push_back(first_head + head);
        }
      }
    }
    home_counts_[peer] = std::ssize(home_rows_) - before;
  }
  home_index_ = sparsity::Upload(home_rows_, network.device);

  int64_t covered = 0;
  for (const TokenRange& shard : shards) {
    if (shard.size() == 0) continue;
    if (shard.begin < covered) shards_overlap_ = crosses_ranks_ = true;
    covered = shard.end;
  }

  const RowRequest& mine = requests[network.group.rank()];
  const int64_t rows_per_token = batch * std::ssize(mine.heads);
  int64_t tokens = 0;
  for (const TokenRange& range : mine.tokens) tokens += range.size();
  task_shape_ = {tokens, batch, std::ssize(mine.heads)};
  std::vector<int64_t> task_rows;
  for (size_t peer = 0; peer < shards.size(); ++peer) {
    int64_t earlier = 0;
    for (const TokenRange& range : mine.tokens) {
      const TokenRange there = range.Intersect(shards[peer]);
      const int64_t first = (earlier + there.begin - range.begin) * rows_per_token;
      const int64_t count = there.size() * rows_per_token;
      task_counts_[peer] += count;
      for (int64_t i = 0; shards_overlap_ && i < count; ++i) task_rows.push_back(first + i);
      earlier += range.size();
    }
  }
  if (shards_overlap_) task_index_ = sparsity::Upload(task_rows, network.device);
}

Route Route::Filter(const RowMasks& masks) const {
  Route filtered = *this;
  filtered.home_rows_ = KeptRows(masks.home, filtered.home_counts_);
  for (int64_t& row : filtered.home_rows_) row = home_rows_[row];
  filtered.home_index_ = sparsity::Upload(filtered.home_rows_, network_->device);
  filtered.task_index_ =
      sparsity::Upload(KeptRows(masks.task, filtered.task_counts_), network_->device);
  return filtered;
}

Transfer Route::Send(at::Tensor rows, const std::vector<int64_t>& send_counts,
                     const std::vector<int64_t>& receive_counts) const {
  Transfer transfer{.sent = std::move(rows)};
  const at::Tensor& sent = transfer.sent;
  if (!crosses_ranks_) {
    transfer.received = sent;
    return transfer;
  }
  const ProcessGroup& group = network_->group;
  network_->bytes_sent +=
      (sent.size(0) - send_counts[group.rank()]) * sent.size(1) * sent.element_size();
  transfer.received = at::empty({c10::sum_integers(receive_counts), sent.size(1)}, sent.options());
  transfer.pending = group.AllToAll(transfer.received, sent, receive_counts, send_counts);
  return transfer;
}

Transfer Route::Deliver(const at::Tensor& home) const {
  return Send(AsRows(home).index_select(0, home_index_), home_counts_, task_counts_);
}

at::Tensor Route::Receive(Transfer& delivery) const {
  at::Tensor rows = delivery.Wait();
  delivery.sent.reset();
  if (task_index_.defined()) {
    at::Tensor all = at::zeros({c10::multiply_integers(task_shape_), rows.size(1)}, rows.options());
    rows = shards_overlap_ ? all.index_add_(0, task_index_, rows)
                           : ScatterRows(all, task_index_, rows);
  }
  return rows.view({task_shape_[0], task_shape_[1], task_shape_[2], rows.size(1)})
      .permute({1, 2, 0, 3});
}

Transfer Route::Return(at::TensorList parts) const {
  std::vector<at::Tensor> by_token;
  for (const at::Tensor& part : parts) by_token.push_back(part.permute({2, 0, 1, 3}));
  at::Tensor rows = AsRows((parts.size() == 1 ? by_token[0] : at::cat(by_token, 3)).contiguous());
  if (task_index_.defined()) rows = rows.index_select(0, task_index_);
  return Send(std::move(rows), task_counts_, home_counts_);
}

void Route::CopyHome(Transfer& returned, const at::Tensor& home) const {
  ScatterRows(AsRows(home), home_index_, returned.Wait());
}

void Route::AddHome(Transfer& returned, const at::Tensor& home) const {
  AsRows(home).index_add_(0, home_index_, returned.Wait().to(home.scalar_type()));
}

}  // namespace dsv::attention
