#include "kernels/selection.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

constexpr int64_t kQuarters = 4;
constexpr int64_t kKeysPerTerm = 4;

// Pads `dim` with `fill` to a multiple of `run`, and splits it into [runs, run].
at::Tensor SplitIntoRuns(const at::Tensor& values, int64_t dim, int64_t run,
                         const at::Scalar& fill = 0) {
  const c10::SymInt size = values.sym_size(dim);
  const c10::SymInt runs = (size + run - 1) / run;
  if (runs * run == size) return values.unflatten_symint(dim, {runs, run});
  std::vector<c10::SymInt> padding(2 * (values.dim() - dim), 0);
  padding.back() = runs * run - size;
  return at::constant_pad_nd_symint(values, padding, fill).unflatten_symint(dim, {runs, run});
}

at::Tensor MeansOfOneSegment(const at::Tensor& rows, int64_t run) {
  const c10::SymInt count = rows.sym_size(2);
  const c10::SymInt whole = count / run;
  at::Tensor means =
      rows.narrow_symint(2, 0, whole * run).unflatten_symint(2, {whole, run}).mean(3);
  if (whole * run == count) return means;
  return at::cat({means, rows.slice_symint(2, whole * run).mean(2, true)}, 2);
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
                    at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                    const Segments& segments) {
  CheckScoring(query_means, keys, group_size);
  TORCH_CHECK(first_query >= 0 && first_query % group_size == 0, "select_keys: first_query is ",
              first_query, "; expected a multiple of group_size, ", group_size);
  const int64_t rows = std::max<int64_t>(1, std::ssize(segments.queries));
  TORCH_CHECK(keys.sym_size(1) * rows == std::ssize(key_counts), "select_keys: key_counts has ",
              key_counts.size(), " entries; expected one for each of ", keys.sym_size(1),
              " heads in each of ", rows, " query segments");
  for (size_t at = 0; at < key_counts.size(); ++at) {
    const c10::SymInt visible = segments.queries.empty()
                                    ? keys.sym_size(2)
                                    : segments.queries[at * rows / key_counts.size()].VisibleKeys();
    TORCH_CHECK(key_counts[at] >= 0 && visible >= key_counts[at], "select_keys: key_counts holds ",
                key_counts[at], "; expected 0 to ", visible);
  }
}

void CheckSegments(const at::Tensor& query_means, const at::Tensor& keys, int64_t first_query,
                   const Segments& segments) {
  segments.Check("select_keys", std::numeric_limits<int>::max(), keys.size(2));
  const int64_t means = CountPieces(segments.QueryLengths(), kQueryRun);
  TORCH_CHECK(segments.empty() || (first_query == 0 && query_means.size(2) == means),
              "select_keys: there are ", query_means.size(2), " query means and first_query is ",
              first_query, "; these segments need ", means, " and 0");
}

void CheckHints(const at::Tensor& query_means, const at::Tensor& keys, int64_t first_query,
                const SelectionHints& hints, const Segments& segments) {
  if (hints.key_weights.defined()) {
    CheckTensor("select_keys", "key_weights", hints.key_weights, keys.sym_sizes().slice(0, 3),
                at::kFloat, keys.device());
  }
  if (!hints.query_places.defined()) return;
  const int64_t end = CeilDiv(first_query + query_means.size(2) * kQueryRun, kCell) * kCell;
  const int64_t rows =
      segments.empty() ? std::min(end, keys.size(2)) - first_query / kCell * kCell
                       : std::max(hints.query_places.size(-1), segments.queries.back().places.end);
  CheckTensor("select_keys", "query_places", hints.query_places, {keys.size(0), keys.size(1), rows},
              at::kInt, keys.device());
}

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor SelectKeysOperator(const at::Tensor& query_means, const at::Tensor& keys,
                              at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                              double scale, const OptionalTensor& query_places,
                              const OptionalTensor& key_weights, at::IntArrayRef key_lengths,
                              at::IntArrayRef query_segments) {
  return SelectKeys(query_means, keys, key_counts, group_size, first_query, scale,
                    {OrUndefined(query_places), OrUndefined(key_weights)},
                    Segments::FromNumbers(key_lengths, query_segments));
}

at::Tensor SelectKeysShape(const at::Tensor& query_means, const at::Tensor& keys,
                           at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                           double /*scale*/, const OptionalTensor& /*query_places*/,
                           const OptionalTensor& /*key_weights*/, at::IntArrayRef key_lengths,
                           at::IntArrayRef query_segments) {
  const Segments segments = Segments::FromNumbers(key_lengths, query_segments);
  CheckSelecting(query_means, keys, key_counts, group_size, first_query, segments);
  const int64_t means_per_group = group_size / kQueryRun;
  const c10::SymInt groups = segments.empty()
                                 ? (query_means.sym_size(2) + means_per_group - 1) / means_per_group
                                 : CountPieces(segments.QueryLengths(), group_size);
  return at::empty_symint(
      {keys.sym_size(0), keys.sym_size(1), groups, (keys.sym_size(2) + kKeyRun - 1) / kKeyRun},
      keys.options().dtype(at::kLong));
}

at::Tensor AveragedByATen(const at::Tensor& queries, const at::Tensor& order,
                          const Segments& segments) {
  const at::Tensor rows = InOrder(queries.detach(), order);
  if (segments.empty()) return RunMeans(rows, kQueryRun).contiguous();
  std::vector<at::Tensor> means;
  means.reserve(segments.queries.size());
  for (const QuerySegment& segment : segments.queries) {
    means.push_back(RunMeans(rows.slice(2, segment.places.begin, segment.places.end), kQueryRun));
  }
  return at::cat(means, 2);
}

template <auto kImplementation>
at::Tensor QueryMeansOperator(const at::Tensor& queries, const OptionalTensor& order,
                              at::IntArrayRef key_lengths, at::IntArrayRef query_segments) {
  return kImplementation(queries, OrUndefined(order),
                         Segments::FromNumbers(key_lengths, query_segments));
}

at::Tensor BitValues(const at::Tensor& like) {
  const auto options = like.options().dtype(at::kLong);
  return at::ones({kKeyRun}, options).bitwise_left_shift(at::arange(kKeyRun, options));
}

}  // namespace

at::Tensor RunMeans(const at::Tensor& rows, int64_t run, at::IntArrayRef lengths) {
  TORCH_CHECK(rows.dim() == 4 && run > 0, "run_means: rows is ", rows.sym_sizes(), " and run is ",
              run, "; expected [batch, heads, rows, dim] and a positive run");
  if (!lengths.empty()) {
    CheckLengths("run_means", lengths, rows.size(2));
    std::vector<at::Tensor> means = rows.split_with_sizes(lengths, 2);
    for (at::Tensor& segment : means) segment = MeansOfOneSegment(segment, run);
    return at::cat(means, 2);
  }
  return MeansOfOneSegment(rows, run);
}

at::Tensor QueryMeans(const at::Tensor& queries, const at::Tensor& order,
                      const Segments& segments) {
  if (!segments.empty())
    segments.Check("query_means", queries.size(2), CountPieces(segments.key_lengths, 1));
  if (order.defined()) {
    CheckTensor("query_means", "order", order, queries.sym_sizes().slice(0, 3), at::kInt,
                queries.device());
  }
  if constexpr (bindings::kBuilt) {
    if (queries.dim() == 4 && bindings::CanAverage(queries))
      return bindings::RunMeans<kQueryRun>(queries, order, segments);
  }
  return AveragedByATen(queries, order, segments);
}

at::Tensor KeyMeans(const at::Tensor& rows, const at::Tensor& order, const at::Tensor& means) {
  if (order.defined()) {
    CheckTensor("key_means", "order", order, rows.sym_sizes().slice(0, 3), at::kInt, rows.device());
  }
  if (means.defined()) {
    CheckTensor("key_means", "means", means,
                {rows.size(0), rows.size(1), CeilDiv(rows.size(2), kKeyRun), rows.size(3)},
                rows.scalar_type(), rows.device());
  }
  if constexpr (bindings::kBuilt) {
    if (rows.dim() == 4 && bindings::CanAverage(rows))
      return bindings::RunMeans<kKeyRun>(rows, order, {}, means);
  }
  const at::Tensor result = RunMeans(InOrder(rows.detach(), order), kKeyRun);
  return means.defined() ? means.copy_(result) : result;
}

at::Tensor GroupScores(const at::Tensor& query_means, const at::Tensor& keys, int64_t group_size,
                       double scale, at::IntArrayRef span_lengths) {
  CheckScoring(query_means, keys, group_size);
  const at::NoGradGuard no_gradient;
  const at::ScalarType wide = AccumulateType(keys);
  const int64_t means_per_group = group_size / kQueryRun;
  const at::Tensor weights = at::matmul(query_means.to(wide) * scale, keys.to(wide).mT());
  std::vector<at::Tensor> samples =
      span_lengths.empty() ? std::vector{weights} : weights.split_with_sizes(span_lengths, 3);
  for (at::Tensor& sample : samples) {
    sample =
        SplitIntoRuns(sample.slice(3, 0, {}, kSampleStride), 3, kKeysPerTerm, -INFINITY).amax(4);
  }
  const at::Tensor terms = at::cat(samples, 3);
  const at::Tensor peak = terms.amax(3, true);
  const at::Tensor total = (terms - peak).exp_().sum(3, true);
  weights.sub_(peak + (total * (1 << kSampleMarginBits)).log()).exp_().clamp_max_(1).nan_to_num_(0);
  const at::Tensor by_group = SplitIntoRuns(weights, 2, means_per_group);
  return SplitIntoRuns(by_group, 3, CeilDiv(means_per_group, kQuarters)).amax(4).sum(3);
}

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints, const Segments& segments) {
  CheckSelecting(query_means, keys, key_counts, group_size, first_query, segments);
  CheckSegments(query_means, keys, first_query, segments);
  CheckHints(query_means, keys, first_query, hints, segments);
  TORCH_CHECK(std::isfinite(scale) && scale > 0, "select_keys: scale is ", scale,
              "; expected a positive number");
  if constexpr (bindings::kBuilt) {
    if (bindings::CanSelect(keys, group_size))
      return bindings::SelectKeys(query_means, keys, key_counts, group_size, first_query, scale,
                                  hints, segments);
  }
  if (keys.is_cuda()) {
    TORCH_WARN_ONCE(
        "select_keys: taking the slow ATen path for ", keys.scalar_type(), " ", keys.sizes(),
        " in groups of ", group_size,
        ". The kernel needs a CUDA build, bf16, a rank up to 128, and groups of 32 to 256");
  }
  return twins::SelectKeys(query_means, keys, key_counts, group_size, first_query, scale, hints,
                           segments);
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
  library.def("run_means(Tensor rows, int run, int[] lengths=[]) -> Tensor", RunMeans);
  library.def(
      "query_means(Tensor queries, Tensor? order=None, int[] key_lengths=[], int[] "
      "query_segments=[]) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("query_means", c10::DispatchKey::CompositeExplicitAutograd,
               QueryMeansOperator<QueryMeans>);
  library.impl("query_means", c10::DispatchKey::Meta, QueryMeansOperator<AveragedByATen>);
  library.impl("query_means", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.def("pack_selection(Tensor selected) -> Tensor", PackSelection);
  library.def("unpack_selection(Tensor selection, int keys) -> Tensor", UnpackSelection);
  library.def(
      "group_scores(Tensor query_means, Tensor keys, int group_size, float scale, int[] "
      "span_lengths=[]) -> Tensor",
      GroupScores);
  library.def(
      "select_keys(Tensor query_means, Tensor keys, int[] key_counts, int group_size, "
      "int first_query, float scale, Tensor? query_places=None, Tensor? key_weights=None, "
      "int[] key_lengths=[], int[] query_segments=[]) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("select_keys", c10::DispatchKey::CompositeExplicitAutograd, SelectKeysOperator);
  library.impl("select_keys", c10::DispatchKey::Meta, SelectKeysShape);
  library.impl("select_keys", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace dsv::kernels
