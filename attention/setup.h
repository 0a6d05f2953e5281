// These functions choose the values that all ranks must agree on before self-attention's first
// step. Every rank must make the same calls. `context_ranks` is the context-parallel group's size.

#pragma once

#include <cstdint>
#include <memory>

#include "attention/exchange/network.h"
#include "attention/self_attention.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// Tests that the GPU kernels give correct results. Returns the kernels' timings, and the density
// (fraction of keys attended to) above which a head runs dense. So that all ranks agree, the
// timings come from `options.calibration` if that is set, and otherwise from rank 0.
Calibration Calibrate(const SelfAttentionOptions& options, const ProcessGroup& all,
                      int context_ranks);

// Returns the object that decides how sparse each head is, or null if attention is always dense.
std::unique_ptr<sparsity::Controller> MakeController(const SelfAttentionOptions& options,
                                                     double dense_above, int context_ranks);

// Each rank owns a range of the tokens, and the boundaries between ranks are multiples of the
// number that this returns. That number is the initial size of a query group (queries that attend
// to the same selected keys). Halving the group size later does not change the number.
int64_t ShardUnit(const SelfAttentionOptions& options);

// Returns the limit on the device bytes that hold selected keys' bit masks for the backward pass.
int64_t SelectionBytes(at::Device device);

// Returns the limit, in bytes, on the data that a rank keeps from one forward call for the backward
// pass: the queries, keys and values fetched from other ranks, and attention's outputs. The result
// is the lowest of all ranks' limits, because the ranks must agree on whether to keep the data.
int64_t AgreeOnKeptRows(const SelfAttentionOptions& options, const Network& network);

}  // namespace dsv::attention
