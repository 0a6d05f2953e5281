// What the ranks settle before self-attention's first step. Every rank makes the same calls.

#pragma once

#include <cstdint>
#include <memory>

#include "attention/exchange/network.h"
#include "attention/self_attention.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// Checks the kernels, and gives every rank the first rank's timings of them.
Calibration Calibrate(const SelfAttentionOptions& options, const ProcessGroup& all,
                      int context_ranks);

// Returns null if attention is always dense.
std::unique_ptr<sparsity::Controller> MakeController(const SelfAttentionOptions& options,
                                                     double dense_above, int context_ranks);

// Each rank holds a multiple of this many tokens. It is the size that query groups start at, so
// that shards stay put when the groups are halved.
int64_t ShardUnit(const SelfAttentionOptions& options);

// The memory that selections may take on the device.
int64_t SelectionBytes(at::Device device);

// The least that any rank may keep of the rows that it fetched, since all must keep the same rows.
int64_t AgreeOnKeptRows(const SelfAttentionOptions& options, const Network& network);

}  // namespace dsv::attention
