// A query group is a set of queries that attend to the same keys. Those keys are the group's
// selection, stored as a bit mask in 64-bit words. These functions find the union of several
// groups' selections, which is what a rank must fetch in order to compute those groups.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/sparse_attention.h"

namespace dsv::sparsity {

// Returns a bit mask of the keys that the kernel reads if the unselected keys' means are supplied
// in `pattern.tail_key` and `tail_value`: the selected keys, plus the keys of kernels::SlopeSample.
at::Tensor KeysRead(const kernels::SparsePattern& pattern, int64_t keys);

// Returns the bitwise OR of a selection over its groups, from [..., groups, words] to [..., words].
at::Tensor UnionOfGroups(const at::Tensor& selection);

// Returns fp64 [batch, heads, levels]. For level i, the groups are split into 2^(i + 1) consecutive
// ranges. Element i is the size of a range's union as a fraction of all keys, averaged over the
// ranges.
at::Tensor KeyUnionShares(const at::Tensor& selection, int64_t keys, int64_t levels);

}  // namespace dsv::sparsity
