// These functions convert tensors to the plain structs that the CUDA kernels take, and launch the
// kernels. The public functions in kernels/ have already checked the arguments. Only a CUDA build
// defines these functions; other builds discard the calls, because kBuilt is false.

#pragma once

#include "kernels/block_ops.h"
#include "kernels/fp8.h"
#include "kernels/gelu.h"
#include "kernels/grouping.h"
#include "kernels/matrix_ops.h"
#include "kernels/product_sum.h"
#include "kernels/selection.h"
#include "kernels/sparse_attention.h"

namespace dsv::kernels::bindings {

#ifdef DSV_CUDA
inline constexpr bool kBuilt = true;
#else
inline constexpr bool kBuilt = false;
#endif

bool CanAverage(const at::Tensor& queries);
// Implements QueryMeans for runs of kQueryRun rows, and KeyMeans for runs of kKeyRun rows.
template <int kRun>
at::Tensor RunMeans(const at::Tensor& rows, const at::Tensor& order, const Segments& segments,
                    at::Tensor means = {});

bool CanSelect(const at::Tensor& keys, int64_t group_size);
at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints, const Segments& segments);

bool CanGroup(const at::Tensor& features);
ContentGroups GroupByContent(const at::Tensor& query_features, const at::Tensor& key_features,
                             at::IntArrayRef query_lengths, at::IntArrayRef key_lengths);

// Returns the name of the kernel that supports these arguments, or an empty name if none does.
std::string_view AttentionBackEnd(const at::Tensor& query, int64_t group_size);
AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern);
AttentionGradients SparseAttentionBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const SparsePattern& pattern,
                                           const AttentionOutput& forward);

bool CanFuse(const at::Tensor& x, const at::Tensor& rotation = {});
// Computes layer norm if `shift` is defined, and RMS norm otherwise.
Branch Norm(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
            const at::Tensor& rotation, double epsilon, bool fp8 = false);
at::Tensor GatedResidual(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gate);

bool CanTakeMatrix(const at::Tensor& matrix);
// Accepts fp32 as well as bf16.
at::Tensor ColumnSums(const at::Tensor& matrices);
at::Tensor Transposed(const at::Tensor& matrix);
at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate);
at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient);
bool CanTakeRank(int64_t rank);
LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights);

bool CanFuseProductSum(const at::Tensor& addend, int64_t depth);
// Every tensor must be contiguous and 16-byte aligned.
void ProductSum(const at::Tensor& result, const at::Tensor& addend, const Factor& left,
                const Factor& right, const at::Tensor& bias, float scale);

// Returns the compute capability, such as 89 for 8.9.
int Capability(at::Device device);
Fp8Rows EmptyFp8(const at::Tensor& rows);
bool CanTakeRows(const at::Tensor& rows);
Fp8Rows QuantizeRows(const at::Tensor& rows, bool after_gelu);
Fp8Rows TransposeToFp8(const at::Tensor& matrix, const at::Tensor& factors);
GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient,
                          GeluResults results);

}  // namespace dsv::kernels::bindings
