// A kernel's twin is its plain ATen version. It is the reference in tests, and the fallback for
// CPUs and unsupported types. The public functions in kernels/ have already checked the arguments.

#pragma once

#include "kernels/fp8.h"
#include "kernels/gelu.h"
#include "kernels/grouping.h"
#include "kernels/matrix_ops.h"
#include "kernels/product_sum.h"
#include "kernels/selection.h"
#include "kernels/sparse_attention.h"

namespace dsv::kernels::twins {

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints, const Segments& segments);

ContentGroups GroupByContent(const at::Tensor& query_features, const at::Tensor& key_features,
                             at::IntArrayRef query_lengths, at::IntArrayRef key_lengths);

AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern);

AttentionGradients SparseAttentionBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const SparsePattern& pattern,
                                           const AttentionOutput& forward);

at::Tensor ModulatedLayerNorm(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                              double epsilon);

at::Tensor RmsNormRope(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& rotation,
                       double epsilon);

at::Tensor GatedResidual(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gate);

at::Tensor ColumnSums(const at::Tensor& matrices);
at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate);
at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient);
LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights);
// Returns the sum in fp32, or in fp64 for fp64 operands. `addend` may be undefined.
at::Tensor ProductSum(const at::Tensor& addend, const Factor& left, const Factor& right,
                      const at::Tensor& bias, float scale);

Fp8Rows QuantizeRows(const at::Tensor& rows);
at::Tensor Fp8Product(const Fp8Rows& left, const Fp8Rows& right, const at::Tensor& bias);
Fp8Rows TransposeToFp8(const at::Tensor& matrix, const at::Tensor& factors);
GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient,
                          GeluResults results);

}  // namespace dsv::kernels::twins
