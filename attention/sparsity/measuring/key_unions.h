// The keys that several query groups select between them, which is what selective fetch moves.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::sparsity {

// A selection's union over its groups: [..., groups, words] to [..., words].
at::Tensor UnionOfGroups(const at::Tensor& selection);

// fp64 [batch, heads, levels]. Element i is the share of the keys in the union of 1 / 2^(i + 1) of
// the groups, averaged over those parts.
at::Tensor KeyUnionShares(const at::Tensor& selection, int64_t keys, int64_t levels);

}  // namespace dsv::sparsity
