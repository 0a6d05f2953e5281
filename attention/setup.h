// These functions choose the values that all ranks must agree on before self-attention's first
// step. Every rank must make the same calls. `context_ranks` is the context-parallel group's size.

#pragma once

#include <cstdint>
#include <memory>

#include "attention/exchange/network.h"
#include "attention/self_attention.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// Tests that the GPU kernels give correct results. Returns their timings, and the density (fraction
// of keys attended to) above which a head runs dense. So that all ranks agree, the timings come
// from `options.calibration` if that is set, and otherwise from rank 0.
Calibration Calibrate(const SelfAttentionOptions& options, const ProcessGroup& all,
                      int context_ranks);

// Returns the object that decides how sparse each head is, or null if attention is always dense.
std::unique_ptr<sparsity::Controller> MakeController(const SelfAttentionOptions& options,
                                                     double dense_above, int context_ranks);

// Each rank owns a range of the tokens, and the boundaries between ranks are multiples of the
// number that this returns. That number is the initial size of a query group (queries that attend
// to the same selected keys). It stays the same if the group size is later halved.
int64_t ShardUnit(const SelfAttentionOptions& options);

// Returns the most bytes of device memory for the selected keys' bit masks, which are saved for the
// backward pass.
int64_t SelectionBytes(at::Device device);

// Returns the most bytes of fetched queries, keys and values, and of their outputs, that a rank may
// keep from one forward call for the backward pass. The result is the lowest of all ranks' limits,
// because the ranks must agree on whether to keep this data or to send it again.
int64_t AgreeOnKeptRows(const SelfAttentionOptions& options, const Network& network);

}  // namespace dsv::attention
