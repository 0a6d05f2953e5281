// A query group is a set of queries that share one selection of keys, which is stored as a bit mask
// in 64-bit words. These functions find the keys that any of several groups selects. A rank that
// computes those groups and fetches only the selected keys must receive exactly that union.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/sparse_attention.h"

namespace dsv::sparsity {

// Returns the selection, together with the keys from which the tail's slope is estimated. Attention
// reads the rows of no other keys, if it is given the tail's means.
at::Tensor KeysRead(const kernels::SparsePattern& pattern, int64_t keys);

// Returns the bitwise OR of a selection over its groups, from [..., groups, words] to [..., words].
at::Tensor UnionOfGroups(const at::Tensor& selection);

// Returns fp64 [batch, heads, levels]. For level i, the groups are cut into 2^(i + 1) consecutive
// parts, and the result is the mean share of the keys that one part's groups select between them.
at::Tensor KeyUnionShares(const at::Tensor& selection, int64_t keys, int64_t levels);

}  // namespace dsv::sparsity
