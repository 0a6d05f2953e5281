// Tensor helpers that the operators, their ATen versions and their CUDA bindings share.

#pragma once

#include <ATen/ATen.h>

#include "kernels/sparse_attention.h"

namespace dsv::kernels {

// The type in which sums over `values` are taken.
inline at::ScalarType AccumulateType(const at::Tensor& values) {
  return values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

inline std::optional<at::Tensor> IfDefined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline at::Tensor OrUndefined(const std::optional<at::Tensor>& tensor) {
  return tensor.value_or(at::Tensor());
}

// Concatenates `parts`. Unlike at::cat, this does not copy a single part.
inline at::Tensor Concatenate(at::TensorList parts, int64_t dim = 0) {
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

// Returns whether the tensor is dense, which here means contiguous and 16-byte aligned.
inline bool IsDense(const at::Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// Returns the tensor if it is dense or undefined, and a dense copy otherwise.
inline at::Tensor Dense(const at::Tensor& tensor) {
  return !tensor.defined() || IsDense(tensor) ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Returns an empty [batch, heads, tokens, dim] tensor. Its memory has the heads and tokens in the
// same order as `like`.
inline at::Tensor EmptyLikeHeads(const at::Tensor& like) {
  const auto size = like.sym_sizes();
  if (like.sym_stride(1) < like.sym_stride(2)) {
    return at::empty_symint({size[0], size[2], size[1], size[3]}, like.options()).transpose(1, 2);
  }
  return at::empty_symint(size, like.options());
}

inline bool LeavesQueriesOut(const at::Tensor& query, const SparsePattern& pattern) {
  if (!pattern.segments.empty())
    return query.sym_size(2) != CountPieces(pattern.segments.QueryLengths(), 1);
  return pattern.query_order.defined() && pattern.query_order.sym_size(2) != query.sym_size(2);
}

// Returns the indices in `spans`, in order, as int64 on the device of `like`.
inline at::Tensor IndicesIn(const std::vector<Span>& spans, const at::Tensor& like) {
  std::vector<at::Tensor> parts;
  parts.reserve(spans.size());
  for (const Span& span : spans)
    parts.push_back(at::arange(span.begin, span.end, like.options().dtype(at::kLong)));
  return at::cat(parts);
}

// Allocates a result with a row for each query. It is zeroed if the pattern omits any queries.
inline at::Tensor EmptyLikeQueries(const at::Tensor& query, const SparsePattern& pattern) {
  const at::Tensor rows = EmptyLikeHeads(query);
  return LeavesQueriesOut(query, pattern) ? rows.zero_() : rows;
}

inline std::vector<c10::SymInt> LogSumExpSizes(const at::Tensor& query,
                                               const SparsePattern& pattern) {
  std::vector<c10::SymInt> sizes = query.sym_sizes().slice(0, 3).vec();
  if (pattern.tail_gains.defined()) sizes.insert(sizes.begin(), 2);
  return sizes;
}

inline AttentionOutput EmptyOutput(const at::Tensor& query, const SparsePattern& pattern) {
  const at::Tensor log_sum_exp = at::empty_symint(LogSumExpSizes(query, pattern),
                                                  query.options().dtype(AccumulateType(query)));
  if (LeavesQueriesOut(query, pattern)) log_sum_exp.fill_(-INFINITY);
  return {EmptyLikeQueries(query, pattern), log_sum_exp};
}

inline AttentionGradients EmptyGradients(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value, const SparsePattern& pattern) {
  AttentionGradients gradients{EmptyLikeQueries(query, pattern), EmptyLikeHeads(key),
                               EmptyLikeHeads(value)};
  if (pattern.tail_key.defined()) {
    gradients.tail_key = EmptyLikeHeads(pattern.tail_key);
    gradients.tail_value = EmptyLikeHeads(pattern.tail_value);
  }
  return gradients;
}

inline void CheckTensor(const char* operation, const char* name, const at::Tensor& tensor,
                        c10::SymIntArrayRef sizes, at::ScalarType type, at::Device device) {
  TORCH_CHECK(tensor.defined(), operation, ": ", name, " is missing");
  TORCH_CHECK(
      tensor.sym_sizes() == sizes && tensor.scalar_type() == type && tensor.device() == device,
      operation, ": ", name, " is ", tensor.scalar_type(), " ", tensor.sym_sizes(), " on ",
      tensor.device(), "; expected ", type, " ", sizes, " on ", device);
}

}  // namespace dsv::kernels
