#include "kernels/selection.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

constexpr int64_t kQuarters = 4;
constexpr int64_t kKeysPerTerm = 4;

// Pads `dim` with zeros to a multiple of `run`, and splits it into [runs, run].
at::Tensor SplitIntoRuns(const at::Tensor& values, int64_t dim, int64_t run) {
  const c10::SymInt size = values.sym_size(dim);
  const c10::SymInt runs = (size + run - 1) / run;
  if (runs * run == size) return values.unflatten_symint(dim, {runs, run});
  std::vector<c10::SymInt> padding(2 * (values.dim() - dim), 0);
  padding.back() = runs * run - size;
  return at::constant_pad_nd_symint(values, padding).unflatten_symint(dim, {runs, run});
}

void CheckScoring(const at::Tensor& query_means, const at::Tensor& keys, int64_t group_size) {
  TORCH_CHECK(query_means.dim() == 4 && keys.dim() == 4 &&
                  query_means.sym_size(0) == keys.sym_size(0) &&
                  query_means.sym_size(1) == keys.sym_size(1) &&
                  query_means.sym_size(3) == keys.sym_size(3) && keys.sym_size(2) > 0,
              "select_keys: query_means is ", query_means.sym_sizes(), " and keys is ",
              keys.sym_sizes(), "; expected [batch, heads, means, rank] and [batch, heads, keys, ",
              "rank], with at least one key");
  TORCH_CHECK(keys.is_floating_point() && query_means.dtype() == keys.dtype() &&
                  query_means.device() == keys.device(),
              "select_keys: query_means is ", query_means.toString(), " and keys is ",
              keys.toString(), "; expected one floating-point type on one device");
  TORCH_CHECK(group_size > 0 && group_size % kQueryRun == 0, "select_keys: group_size is ",
              group_size, "; expected a positive multiple of ", kQueryRun);
}

void CheckSelecting(const at::Tensor& query_means, const at::Tensor& keys,
                    at::IntArrayRef key_counts, int64_t group_size, int64_t first_query) {
  CheckScoring(query_means, keys, group_size);
  TORCH_CHECK(first_query >= 0 && first_query % group_size == 0, "select_keys: first_query is ",
              first_query, "; expected a multiple of group_size, ", group_size);
  TORCH_CHECK(keys.sym_size(1) == std::ssize(key_counts), "select_keys: key_counts has ",
              key_counts.size(), " entries; expected one for each of ", keys.sym_size(1), " heads");
  for (const int64_t count : key_counts) {
    TORCH_CHECK(count >= 0 && keys.sym_size(2) >= count, "select_keys: key_counts holds ", count,
                "; expected 0 to ", keys.sym_size(2));
  }
}

void CheckHints(const at::Tensor& query_means, const at::Tensor& keys, int64_t first_query,
                const SelectionHints& hints) {
  if (hints.key_weights.defined()) {
    CheckTensor("select_keys", "key_weights", hints.key_weights, keys.sym_sizes().slice(0, 3),
                at::kFloat, keys.device());
  }
  if (!hints.query_places.defined()) return;
  const int64_t end = CeilDiv(first_query + query_means.size(2) * kQueryRun, kCell) * kCell;
  CheckTensor(
      "select_keys", "query_places", hints.query_places,
      {keys.size(0), keys.size(1), std::min(end, keys.size(2)) - first_query / kCell * kCell},
      at::kInt, keys.device());
}

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor SelectKeysOperator(const at::Tensor& query_means, const at::Tensor& keys,
                              at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                              double scale, const OptionalTensor& query_places,
                              const OptionalTensor& key_weights) {
  return SelectKeys(query_means, keys, key_counts, group_size, first_query, scale,
                    {OrUndefined(query_places), OrUndefined(key_weights)});
}

at::Tensor SelectKeysShape(const at::Tensor& query_means, const at::Tensor& keys,
                           at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                           double /*scale*/, const OptionalTensor& /*query_places*/,
                           const OptionalTensor& /*key_weights*/) {
  CheckSelecting(query_means, keys, key_counts, group_size, first_query);
  const int64_t means_per_group = group_size / kQueryRun;
  return at::empty_symint({keys.sym_size(0), keys.sym_size(1),
                           (query_means.sym_size(2) + means_per_group - 1) / means_per_group,
                           (keys.sym_size(2) + kKeyRun - 1) / kKeyRun},
                          keys.options().dtype(at::kLong));
}

at::Tensor AveragedByATen(const at::Tensor& queries, const OptionalTensor& order) {
  return RunMeans(InOrder(queries.detach(), OrUndefined(order)), kQueryRun).contiguous();
}

at::Tensor QueryMeansOperator(const at::Tensor& queries, const OptionalTensor& order) {
  return QueryMeans(queries, OrUndefined(order));
}

at::Tensor BitValues(const at::Tensor& like) {
  const auto options = like.options().dtype(at::kLong);
  return at::ones({kKeyRun}, options).bitwise_left_shift(at::arange(kKeyRun, options));
}

}  // namespace

at::Tensor RunMeans(const at::Tensor& rows, int64_t run) {
  TORCH_CHECK(rows.dim() == 4 && run > 0, "run_means: rows is ", rows.sym_sizes(), " and run is ",
              run, "; expected [batch, heads, rows, dim] and a positive run");
  const c10::SymInt count = rows.sym_size(2);
  const c10::SymInt whole = count / run;
  at::Tensor means =
      rows.narrow_symint(2, 0, whole * run).unflatten_symint(2, {whole, run}).mean(3);
  if (whole * run == count) return means;
  return at::cat({means, rows.slice_symint(2, whole * run).mean(2, true)}, 2);
}

at::Tensor QueryMeans(const at::Tensor& queries, const at::Tensor& order) {
  if (order.defined()) {
    CheckTensor("query_means", "order", order, queries.sym_sizes().slice(0, 3), at::kInt,
                queries.device());
  }
  if constexpr (bindings::kBuilt) {
    if (queries.dim() == 4 && bindings::CanAverage(queries))
      return bindings::QueryMeans(queries, order);
  }
  return AveragedByATen(queries, IfDefined(order));
}

at::Tensor GroupScores(const at::Tensor& query_means, const at::Tensor& keys, int64_t group_size,
                       double scale) {
  CheckScoring(query_means, keys, group_size);
  const at::NoGradGuard no_gradient;
  const at::ScalarType wide = AccumulateType(keys);
  const int64_t means_per_group = group_size / kQueryRun;
  const at::Tensor weights = at::matmul(query_means.to(wide) * scale, keys.to(wide).mT());
  const at::Tensor sample = weights.slice(3, 0, {}, kSampleStride);
  const at::Tensor peak = sample.amax(3, true);
  const at::Tensor total =
      SplitIntoRuns((sample - peak).exp_(), 3, kKeysPerTerm).amax(4).sum(3, true);
  weights.sub_(peak + (total * (1 << kSampleMarginBits)).log()).exp_().clamp_max_(1).nan_to_num_(0);
  const at::Tensor by_group = SplitIntoRuns(weights, 2, means_per_group);
  return SplitIntoRuns(by_group, 3, CeilDiv(means_per_group, kQuarters)).amax(4).sum(3);
}

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints) {
  CheckSelecting(query_means, keys, key_counts, group_size, first_query);
  CheckHints(query_means, keys, first_query, hints);
  TORCH_CHECK(std::isfinite(scale) && scale > 0, "select_keys: scale is ", scale,
              "; expected a positive number");
  if constexpr (bindings::kBuilt) {
    if (bindings::CanSelect(keys, group_size))
      return bindings::SelectKeys(query_means, keys, key_counts, group_size, first_query, scale,
                                  hints);
  }
  if (keys.is_cuda()) {
    TORCH_WARN_ONCE(
        "select_keys: taking the slow ATen path for ", keys.scalar_type(), " ", keys.sizes(),
        " in groups of ", group_size,
        ". The kernel needs a CUDA build, bf16, a rank up to 128, and groups of 32 to 256");
  }
  return twins::SelectKeys(query_means, keys, key_counts, group_size, first_query, scale, hints);
}

at::Tensor PackSelection(const at::Tensor& selected) {
  TORCH_CHECK(selected.scalar_type() == at::kBool && selected.dim() > 0,
              "pack_selection: selected is ", selected.toString(), " ", selected.sym_sizes(),
              "; expected bool [..., keys]");
  return (SplitIntoRuns(selected, selected.dim() - 1, kKeyRun) * BitValues(selected)).sum(-1);
}

at::Tensor UnpackSelection(const at::Tensor& selection, int64_t keys) {
  TORCH_CHECK(selection.scalar_type() == at::kLong && selection.dim() > 0 &&
                  selection.sym_size(-1) == CeilDiv(keys, kKeyRun),
              "unpack_selection: selection is ", selection.toString(), " ", selection.sym_sizes(),
              "; expected int64 [..., ", CeilDiv(keys, kKeyRun), "] for ", keys, " keys");
  const at::Tensor bits = selection.unsqueeze(-1).bitwise_and(BitValues(selection)) != 0;
  return bits.flatten(-2).narrow(-1, 0, keys);
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def("run_means(Tensor rows, int run) -> Tensor", RunMeans);
  library.def("query_means(Tensor queries, Tensor? order=None) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("query_means", c10::DispatchKey::CompositeExplicitAutograd, QueryMeansOperator);
  library.impl("query_means", c10::DispatchKey::Meta, AveragedByATen);
  library.impl("query_means", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.def("pack_selection(Tensor selected) -> Tensor", PackSelection);
  library.def("unpack_selection(Tensor selection, int keys) -> Tensor", UnpackSelection);
  library.def(
      "group_scores(Tensor query_means, Tensor keys, int group_size, float scale) -> Tensor",
      GroupScores);
  library.def(
      "select_keys(Tensor query_means, Tensor keys, int[] key_counts, int group_size, "
      "int first_query, float scale, Tensor? query_places=None, Tensor? key_weights=None) -> "
      "Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("select_keys", c10::DispatchKey::CompositeExplicitAutograd, SelectKeysOperator);
  library.impl("select_keys", c10::DispatchKey::Meta, SelectKeysShape);
  library.impl("select_keys", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace dsv::kernels
